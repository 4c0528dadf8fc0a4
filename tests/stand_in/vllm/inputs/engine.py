def tokens_input(prompt_token_ids, *, cache_salt=None):
    return {"prompt_token_ids": prompt_token_ids, "cache_salt": cache_salt}
