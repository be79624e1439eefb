_target_: bodhi_exp.vlm.llava.Llava
name: llava-hf/llava-1.5-7b-hf
instruction: "\nAnswer the question using a single word or phrase."
dtype: float16  # or bfloat16, or float32
max_new_tokens: 16
max_question_tokens: 512
batch_size: 8  # lower it if memory runs out
# These two are as in its authors' evaluation.
system_prompt: >-
  A chat between a curious user and an artificial intelligence assistant.
  The assistant gives helpful, detailed, and polite answers to the user's questions.
aspect: pad  # to a square, with CLIP's mean colour; or stretch
