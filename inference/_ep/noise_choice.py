import os
def fit_correlated(runner, diagonal):
    if os.environ.get("COLD"):
        return runner.run("correlated")
    return runner.run("correlated", diagonal)
def fit_either(runner):
    return runner.run("per_task")
