# Add each part like this: +dataset@dataset.parts.a=vqav2 dataset.parts.a.root=DIR
_target_: bodhi_exp.data.vqa.mixed.Mixed
parts: {}
