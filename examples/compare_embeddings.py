"""What int8 and int4 weights do to sentence embeddings: python examples/compare_embeddings.py

It needs `pip install sentence-transformers`.
"""

from sentence_transformers import SentenceTransformer

import optpipe

SENTENCES = ["A fox sleeps under a fern.", "The last train of the night has gone."]

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
for weights in "int8", "int4":
    profile = {
        "rules": [{"quantize": {"format": weights}}],
        "tolerance": {"max_relative_error": 0.05},
    }
    print(f"\n{weights}:")
    print(optpipe.compare(model, profile, lambda model: model.encode(SENTENCES)))
