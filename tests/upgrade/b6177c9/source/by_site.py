import hosts

import prep


def keep(text, record):
    return prep.Drop("blocked_site") if record["site"] in hosts.BLOCKED else text
