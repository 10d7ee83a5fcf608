import ipubuild

DOIT_CONFIG = ipubuild.doit_config()


def task_ipubuild():
    return ipubuild.tasks()
