_target_: bodhi_exp.assessors.paper_bas.PaperBas
components: ${K}
