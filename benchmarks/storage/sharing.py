"""The cases in which images have most of their bytes in common."""

import json
import statistics

from .figures import Figure
from .fleet import code_image, succeeded
from .meters import compressed_size, grown
from .plan import MB

READ_DRIVE = "dd if=/dev/vdb of=/dev/null bs=4M iflag=direct"


def template(plan, fleets):
    fleet = fleets("template")
    fleet.only_worker(stock=True)
    stored_base, raw_base = compressed_size(code_image()), code_image().stat().st_blocks * 512
    with fleet.client.sandbox(template="code") as sandbox:  # stores what a fleet needs only once
        sandbox.freeze()
    fleet.settle()
    yield Figure("the kit, `code` and its base snapshot: in the store", fleet.stored() / MB, "MB")
    at_start, (bases_at_start, local_at_start) = fleet.stored(), fleet.on_worker()

    succeeded(fleet.client.build_template("line", base="code", run="echo hello > /etc/greeting").wait())
    fleet.settle()
    growth = (built := fleet.stored()) - at_start
    note = f"{growth / MB:.2f} MB of {stored_base / MB:.0f}"
    yield Figure("one-line template: new in the store", 100 * growth / stored_base, "%", note, at_most=2)

    succeeded(fleet.client.run(f"{READ_DRIVE} && grep -q hello /etc/greeting", template="line", timeout="1h"))
    fleet.settle()
    bases, local = fleet.on_worker()
    growth = grown(local_at_start, local)
    note = f"{growth / MB:.2f} MB of {raw_base / MB:.0f}"
    yield Figure("one-line template: new on a worker", 100 * growth / raw_base, "%", note, at_most=2)
    yield Figure("its base snapshot: new in the store", (fleet.stored() - built) / MB, "MB")
    yield Figure("its base snapshot: new on a worker", grown(bases_at_start, bases) / MB, "MB")


def images(plan, fleets):
    facts, fleet = json.loads(plan.input("family.json").read_text()), fleets("images")
    differences, count = facts["differences"], min(plan.images, plan.most_images)

    def start(number):
        return fleet.client.import_template(f"image{number}", plan.input("family"), image=str(number))

    fleet.only_worker()
    fleet.settle_first_worker()
    at_start = fleet.stored()
    succeeded(start(0).wait())
    fleet.settle()
    first = fleet.stored() - at_start
    for job in [start(number) for number in range(1, count)]:  # the worker runs two at a time
        succeeded(job.wait())
    fleet.settle()
    each = (fleet.stored() - at_start - first) / (count - 1)
    total, base = first + each * (plan.images - 1), first - differences[0]
    note = (
        f"{total / MB:.0f} MB for {plan.images}{f', extrapolated from {count}' * (count < plan.images)}; "
        f"base {base / MB:.1f} MB for {facts['base_bytes'] / MB:.0f} in {facts['base_files']} files; "
        f"each further image {each / MB:.1f} MB for its own {statistics.mean(differences) / MB:.1f}"
    )
    ratio = total / (base + sum(differences))
    yield Figure("imported images: stored, to base plus differences", ratio, "times", note, at_most=1.15)
