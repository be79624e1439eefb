# Tells whether an example was trained on.

_target_: bodhi_exp.attacks.membership.Membership
# The most questions to read; or the most training questions to score, beside as many others.
questions: 200
# How many made-up questions with random answers are drawn. A fair coin decides whether each is trained on. Give 0,
# or 16 or more. `tpr_at_1_canaries` needs about 250.
canaries: 64
# The victim's passes over as many training questions as will be scored. `null` follows `schedule.steps` on the
# whole fold. With a finished run as `adapter`, the reference is tuned for so many.
epochs: 4
# Compare each loss with that under an adapter that is tuned on other images. `false` compares with the untuned
# model, which halves the training. So does a run with under 16 images outside the victim's fold.
reference: true
