_target_: bodhi_exp.vlm.llava.Llava
name: llava-hf/llava-1.5-7b-hf
instruction: "\nAnswer the question using a single word or phrase."
dtype: float16  # or bfloat16, or float32
max_new_tokens: 16
max_question_tokens: 512
