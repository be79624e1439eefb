_target_: bodhi_exp.vlm.smolvlm.SmolVlm
name: HuggingFaceTB/SmolVLM-256M-Instruct
instruction: "\nGive a very brief answer."
dtype: float32  # or bfloat16, or float16
max_new_tokens: 16
max_question_tokens: 512
