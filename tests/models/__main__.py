"""Export published models with `to_onnx` and with torch's two exporters, and print the results.

Then lift the layers of the packages that loop over time in Python.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.models import loops, results, trials
from tests.models.recipe import FOLDER, RECIPES, SITE, use_packages
from tests.models.trials import EXPORTERS, OURS, PEERS

# These verdicts say nothing about an exporter, so the next run tries again.
UNSETTLED = "not run", "broken", "timeout"
NAMES = [*RECIPES, *loops.PACKAGES]


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.models", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all of: {' '.join(NAMES)}")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--no-peers", action="store_true", help="run none of torch's exporters")
    only.add_argument("--only-peers", action="store_true", help="do not run to_onnx")
    parser.add_argument("--publish", action="store_true", help="write the docs' tables")
    parser.add_argument("--jobs", type=int, default=2, help="how many exports run at once")
    parser.add_argument("--timeout", type=int, default=600, help="seconds for each export")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in NAMES]:
        parser.error(f"the models are {NAMES}, got {unknown}")
    if min(options.jobs, options.timeout) < 1:
        parser.error("--jobs and --timeout must be at least 1")
    if not SITE.exists():
        parser.error(f"the models' packages are not in {SITE}. Run: make check-models")
    return options


def publish(source):
    recipes = RECIPES.values()
    missing = [r.name for r in recipes if not all(results.stored(r, e) for e in EXPORTERS)]
    if missing:
        sys.exit(f"--publish needs every exporter's result. First run: {' '.join(missing)}")
    results.publish(recipes)
    if old := [r.name for r in recipes if results.stored(r, OURS)["source"] != source]:
        print(f"Warning: the exporter has changed since these last ran: {' '.join(old)}")


def check_exports(recipes, options):
    """Return the names of the models whose results are worse than the published ones."""
    source = results.source_digest()
    ours = [] if options.only_peers else recipes
    jobs = [(recipe, OURS) for recipe in ours]
    if not options.no_peers:
        jobs += [
            (r, peer) for r in recipes for peer in PEERS if results.verdict(r, peer) in UNSETTLED
        ]

    def run(job):
        recipe, exporter = job
        found = trials.run(recipe.name, exporter, options.timeout)
        results.store(recipe, exporter, found | {"source": source} if exporter == OURS else found)
        error = found.get("error", "") if exporter == OURS else ""
        print(f"{recipe.name}, {exporter}: {found['verdict']}. {error}".strip(), flush=True)

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(run, jobs))
    print(f"\n{results.verdicts(recipes)}\nThe files and logs are in {FOLDER / 'files'}.")
    if options.publish:
        publish(source)
    return [recipe.name for recipe in ours if results.is_worse_than_published(recipe)]


def check_loops(packages, options):
    """Return the names of the layers that fail."""
    use_packages()
    findings = loops.run(packages)
    print(f"\n{loops.summary(findings)}")
    if options.publish and len(packages) == len(loops.PACKAGES):
        loops.publish(findings)
    return [f"{each.package}.{each.layer}" for each in findings if each.problem]


def main():
    options, worse = parse(), []
    names = dict.fromkeys(options.names or NAMES)
    if recipes := [RECIPES[name] for name in names if name in RECIPES]:
        worse += check_exports(recipes, options)
    if (packages := [name for name in loops.PACKAGES if name in names]) and not options.only_peers:
        worse += check_loops(packages, options)
    if worse:
        sys.exit(f"These are wrong, or worse than in the docs: {' '.join(worse)}")


if __name__ == "__main__":
    main()
