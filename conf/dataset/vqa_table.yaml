# Your own CSV, JSON, JSON Lines or Parquet table of images, questions and answers.

_target_: bodhi_exp.data.vqa.table.VqaTable
root: ???
images: null
# How an answer is scored: by [`soft` accuracy](docs/reference/python.md#vqa_accuracy), `exact` match or word
# `recall`. `auto` is soft with four answers or more, recall where the answer type is `open`, and otherwise exact.
score: auto
columns:
  # columns.image, columns.question, columns.answer, columns.id, columns.split, columns.answer_type: The table's own
  # name for each column, if it is not a usual one.
  image: null
  question: null
  answer: null
  id: null
  split: null
  answer_type: null
subset: null
# As in vqav2.
split: ${oc.select:vqa_split,auto}
limit: null
skip_unreadable: false
max_pixels: 80000000
value_range: null
max_file_gb: 2.0
encoding: null
