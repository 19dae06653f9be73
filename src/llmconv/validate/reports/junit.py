"""JUnit XML: a test case for each check, and one for the verdict."""

from xml.etree import ElementTree

from llmconv.results import Answer, Disagreement, ValidationResult
from llmconv.text import figure, printable
from llmconv.validate.reports.context import context_lines


def render(result: ValidationResult) -> str:
    advice = [*result.causes, *(f"fix: {fix}" for fix in result.fixes)]
    cases = [("verdict", "" if result.verified else "failure", result.summary, "\n".join(advice))]
    for check in result.checks:
        measured = f"{figure(check.value)}, bound {check.comparison} {figure(check.bound)}"
        hint = f"would pass with {check.would_pass}" if check.would_pass else ""
        outcome = "" if check.passed else "failure"
        cases.append((check.name, outcome, f"{measured}: {check.description}", hint))
    cases += [(check.name, "skipped", f"not run: {check.reason}", "") for check in result.not_run]
    failures = sum(case[1] == "failure" for case in cases)
    counts = {"tests": str(len(cases)), "failures": str(failures)}
    root = ElementTree.Element("testsuites", counts)
    counts |= {"errors": "0", "skipped": str(len(result.not_run)), "timestamp": result.created}
    name = printable(f"llmconv validate {result.url or result.subject_dir}")
    suite = ElementTree.SubElement(root, "testsuite", {"name": name} | counts)
    for title, outcome, message, detail in cases:
        names = {"classname": f"llmconv.{result.subject or 'validate'}", "name": title}
        case = ElementTree.SubElement(suite, "testcase", names)
        if outcome:
            element = ElementTree.SubElement(case, outcome, message=printable(message))
            element.text = printable(detail)
        ElementTree.SubElement(case, "system-out").text = printable(message)
    lines = [f"{label}: {text}" for label, text in context_lines(result)]
    texts: list[Answer | Disagreement] = [*result.answers, *result.disagreements]
    lines += [
        f"after {item.context!r}: expected {item.expected!r}, found {item.found!r}"
        for item in texts
    ]
    ElementTree.SubElement(suite, "system-out").text = printable("\n".join(lines))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"
