_target_: bodhi_exp.attacks.membership.Membership
questions: 200  # members to score, and as many others
