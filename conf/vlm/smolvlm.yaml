_target_: bodhi_exp.vlm.smolvlm.SmolVlm
name: HuggingFaceTB/SmolVLM-256M-Instruct  # or a SmolVLM2
instruction: "\nGive a very brief answer."
dtype: float32  # or bfloat16, or float16
max_new_tokens: 16
max_question_tokens: 512
batch_size: 8  # lower it if memory runs out
tiles: 1  # split an image into this many tiles along its longer side; the model's own processor takes 4
