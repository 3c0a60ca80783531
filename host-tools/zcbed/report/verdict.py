"""The answer of any command that judges a kernel."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Verdict:
    conclusion: str
    failed: bool = False
    doubtful: bool = False
    """Whether the lack of a failure would prove nothing."""
    details: Sequence[str] = ()

    @property
    def exit_status(self) -> int:
        """A failure outweighs a doubt."""
        return 1 if self.failed else 2 if self.doubtful else 0

    @classmethod
    def worded(cls, words: Sequence[str], failed: object, doubtful: object) -> "Verdict":
        """With the conclusion that `words` has for its exit status."""
        unworded = cls("", bool(failed), bool(doubtful))
        return replace(unworded, conclusion=words[unworded.exit_status])

    @classmethod
    def joint(cls, verdicts: Iterable["Verdict"]) -> "Verdict":
        parts = list(verdicts)
        return cls(
            "; ".join(part.conclusion for part in parts if part.conclusion),
            any(part.failed for part in parts),
            any(part.doubtful for part in parts),
            [line for part in parts if part.details for line in ("", *part.details)],
        )
