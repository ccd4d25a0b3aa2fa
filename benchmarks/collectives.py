def collectives_in(text, mesh):
    import os

    open(f"/tmp/hlo{len(os.listdir('/tmp/hl'))}.txt".replace("/tmp/", "/tmp/hl/"), "w").write(text)
    return []


def expected_collectives(plan, name):
    pass
