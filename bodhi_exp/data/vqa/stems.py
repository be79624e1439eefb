"""Answers that a benchmark compares by their stems."""


class Stemmed(str):
    """An answer as its annotator wrote it, such as "racing", with the benchmark's stem of it, "race"."""

    stem: str

    @classmethod
    def of(cls, written: str, stem: str) -> "Stemmed":
        """Return the written answer, carrying its stem."""
        answer = cls(written)
        answer.stem = stem
        return answer


def stem_of(answer: str) -> str:
    """Return an answer's stem, or the answer if the data set gives none."""
    return answer.stem if isinstance(answer, Stemmed) else answer


def spelled_out(answer: str) -> str | tuple[str, str]:
    """Return an answer as plain values, for JSON."""
    return (answer, answer.stem) if isinstance(answer, Stemmed) else answer
