# The paper's bottom-up strategy: each layer is thresholded on its own scores.

_target_: bodhi_exp.grouping.strategies.Bua
# Cluster similar vectors by [MDAV](docs/reference/python.md#mdav) (maximum distance to average vector), and give
# each its cluster's mean score.
mdav: true
# The smallest size of a cluster.
k: 8
# Let a loose cluster keep its members' own scores. Looseness is the normalised certainty penalty: the mean share of
# each dimension's range that the cluster spans.
ncp: true
# The penalty above which a cluster is loose.
max_ncp: 0.8
