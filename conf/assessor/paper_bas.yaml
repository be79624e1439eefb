_target_: bodhi_exp.assessors.empa.PaperBas
components: ${K}
