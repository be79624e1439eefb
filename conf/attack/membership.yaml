_target_: bodhi_exp.attacks.membership.Membership
questions: 200  # the most training questions to score, beside as many others
canaries: 64  # made-up questions, of which a random half is trained on; 0 plants none
epochs: 4  # passes over the training questions, in place of schedule.steps; null follows schedule.steps
reference: true  # compare each loss with that of an adapter tuned on other images; false takes the untuned model
