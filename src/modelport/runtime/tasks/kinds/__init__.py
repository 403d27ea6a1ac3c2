"""One file for each task: from rows that are ready for the model to answers, as transformers' pipelines give them."""
