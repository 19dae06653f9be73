"""Maps a token's text to the reference's likeliest tokens, for servers that return no ids."""

from llmconv.validate.golden.file import Golden
from llmconv.validate.server.replies import PART_OF_A_CHARACTER, Name, Token


class Spelling:
    def __init__(self, golden: Golden) -> None:
        described = golden.description
        self._golden, self._texts = golden, described.token_texts
        # Servers print no text for these, and some end an answer at any of them.
        self.special = {*(described.stop_ids.allowed if described.stop_ids else ())}
        self.special |= {*(described.serving.special_ids if described.serving else ())}

    def is_special(self, name: Name) -> bool:
        return name in {"", *self.special, *map(self._golden.text, self.special)}

    def is_legible(self, token: int) -> bool:
        return PART_OF_A_CHARACTER not in self._texts.get(token, PART_OF_A_CHARACTER)

    def meanings(self, row: int, name: Name, keeps_spaces: bool) -> list[int]:
        """Return the ids that `name` could stand for, the likeliest first."""
        if isinstance(name, int):
            return [name]
        likeliest = self._golden.columns[row, : self._golden.top].tolist()
        if PART_OF_A_CHARACTER in name:
            return [token for token in likeliest if not self.is_legible(token)]
        # SentencePiece drops the space that starts a text, so "the" may have been " the".
        spellings = (name,) if keeps_spaces else (name, f" {name}")
        return [
            token
            for token in likeliest
            if self._texts.get(token) in spellings
            or (not name and (token in self.special or not self.is_legible(token)))
        ]

    def rivals(self, row: int, token: Token) -> dict[int, float]:
        """Return the listed log-probabilities by id.

        A text that fits several tokens is left out, since equal texts overwrite each other in a
        reply.
        """
        keeps_spaces, found = token.shows_spaces, {}
        for name, logprob in token.rivals.items():
            if name == "" or (isinstance(name, str) and PART_OF_A_CHARACTER in name):
                continue
            if len(meanings := self.meanings(row, name, keeps_spaces)) == 1:
                found[meanings[0]] = logprob
        return found
