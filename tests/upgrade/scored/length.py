def length(texts):
    return [len(text) for text in texts]
