"""The mutant study: does the prover's verdict on a damaged plan match what running it does?

python -m benchmarks.mutants [--each N] [--seed N] [FORM ...]
"""

import argparse
import sys
from collections import Counter

from tests.prover.mutation.study import Trial, trials
from tests.prover.mutation.trials import Outcome
from tests.support.plans import STUDIED


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="*", default=list(STUDIED), help="plans, by name")
    parser.add_argument("--each", type=int, default=50, help="mutants of each plan")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    done: list[Trial] = []
    for form in options.forms:
        for trial in trials(form, options.each, options.seed):
            done.append(trial)
            if trial.is_fault:
                print(f"FAULT in {trial}\n", flush=True)
        print(f"{form}: {len(done)} mutants so far", file=sys.stderr, flush=True)
    print(*report(done), sep="\n")
    return any(trial.is_fault for trial in done)


def report(done: list[Trial]) -> list[str]:
    verdicts = Counter(
        (trial.counterexample.obligation if trial.counterexample else "proved", trial.outcome)
        for trial in done
    )
    rows = [["verdict", *Outcome], ["---"] * (1 + len(Outcome))]
    for verdict in sorted({verdict for verdict, _ in verdicts}, key=lambda v: (v != "proved", v)):
        rows.append([verdict, *(str(verdicts[verdict, outcome]) for outcome in Outcome)])
    changes = Counter(change for trial in done for change in trial.mutant.changes)
    excuses = Counter(trial.excuse or "UNEXPLAINED" for trial in done if trial.is_cautious)
    harmful = [trial for trial in done if trial.outcome is not Outcome.EXACT]
    caught = sum(trial.unsteered is not Outcome.EXACT for trial in harmful)
    return [
        f"{len(done)} mutants, {sum(trial.mutant.mended for trial in done)} of them mended",
        ", ".join(f"{change} {count}" for change, count in changes.most_common()),
        *(f"| {' | '.join(row)} |" for row in rows),
        *(f"cautious: {count} for {excuse}" for excuse, count in excuses.most_common()),
        f"the hostile orders alone catch {caught} of the {len(harmful)} that do harm",
        f"proved but wrong: {sum(trial.is_unsound for trial in done)}",
    ]


if __name__ == "__main__":
    sys.exit(main())
