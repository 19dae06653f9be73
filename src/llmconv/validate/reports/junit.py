"""JUnit XML: a test case for each check, and one for the verdict."""

from xml.etree import ElementTree

from llmconv.results import ValidationResult
from llmconv.text import figure, printable


def render(result: ValidationResult) -> str:
    cases = [("verdict", result.verified, result.summary, "\n".join(result.causes))]
    for check in result.checks:
        measured = f"{figure(check.value)}, bound {check.comparison} {figure(check.bound)}"
        hint = f"would pass with {check.would_pass}" if check.would_pass else ""
        cases.append((check.name, check.passed, measured, hint))
    counts = {"tests": str(len(cases)), "failures": str(sum(not case[1] for case in cases))}
    root = ElementTree.Element("testsuites", counts)
    name = printable(f"llmconv validate {result.subject_dir}")
    suite = ElementTree.SubElement(root, "testsuite", counts, name=name, errors="0", skipped="0")
    for title, passed, message, detail in cases:
        case = ElementTree.SubElement(
            suite, "testcase", classname=f"llmconv.{result.subject}", name=title
        )
        if not passed:
            ElementTree.SubElement(case, "failure", message=printable(message)).text = printable(
                detail
            )
        ElementTree.SubElement(case, "system-out").text = printable(message)
    lines = [f"reference: {result.reference}", *result.notes]
    lines += [
        f"after {item.context!r}: expected {item.expected!r}, found {item.found!r}"
        for item in result.disagreements
    ]
    ElementTree.SubElement(suite, "system-out").text = printable("\n".join(lines))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"
