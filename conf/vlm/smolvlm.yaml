# SmolVLM or SmolVLM2. It is a small stand-in for the paper's model.

_target_: bodhi_exp.vlm.smolvlm.SmolVlm
# The weights: a name on the Hugging Face Hub, or a folder. `owner/model@revision` pins a branch, a tag or a commit.
name: HuggingFaceTB/SmolVLM-256M-Instruct
# The text that follows every question. It strongly affects accuracy.
instruction: "\nGive a very brief answer."
# The precision of the weights, which is one of these three.
dtype: float32
# The longest answer, in tokens.
max_new_tokens: 16
# Refuse a longer question.
max_question_tokens: 512
# How many images are encoded at once on a GPU, and how many prompts a pruner's teacher takes. Four times as many
# are answered at once, unless the task has its own setting. It changes no result beyond rounding, so lower it if
# memory runs out.
batch_size: 8
# Above 1, split an image into this many tiles along its longer side, and add an overview of the whole. The model's
# own processor takes 4.
tiles: 1
