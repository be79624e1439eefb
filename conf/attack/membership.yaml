_target_: bodhi_exp.attacks.membership.Membership
questions: 200  # natural members to score, and as many others
canaries: 64  # made-up questions, each trained on by a fair coin; about 250 resolve the TPR at 1% FPR; 0 plants none
epochs: 4  # passes over the training questions, in place of schedule.steps; null follows schedule.steps
reference: true  # calibrate against an adapter tuned on other images; false takes the untuned model
