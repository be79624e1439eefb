# EMPA's score as the paper gives it: on raw features, with no matching of components and no p-value.

_target_: bodhi_exp.assessors.paper_bas.PaperBas
components: ${K}
