import prep


def keep(text, record):
    if "advert" in text:
        return prep.Drop("advert")
    return None if "draft" in text else text.replace("colour", "color")
