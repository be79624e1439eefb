"""What an attacker's guesses are for. Subclass one of these, and write its `guess`."""

from bodhi_exp.attacks.goals.gallery import GalleryAttack
from bodhi_exp.attacks.goals.label import LabelAttack
from bodhi_exp.attacks.goals.pixels import PixelAttack
from bodhi_exp.attacks.goals.score import ScoredAttack

__all__ = ["GalleryAttack", "LabelAttack", "PixelAttack", "ScoredAttack"]
