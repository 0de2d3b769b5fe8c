def length(completions, **_):
    return [float(len(it.encode())) for it in completions]
