import argparse
import json
from dataclasses import asdict
from pathlib import Path

from tests.benchmarks import jobs


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks.jobs",
        description=jobs.__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("names", nargs="*", help="all by default")
    parser.add_argument(
        "--emulate", action="store_true", help="check results and count replays on the CPU, at small sizes"
    )
    parser.add_argument("--requests", type=int, help="so many are timed; each job has its own number")
    parser.add_argument("--together", type=int, help="jobs that start at once; by default, one for two cores")
    parser.add_argument("--seconds", type=float, default=90, help="the limit for a warm-up or a round")
    parser.add_argument("--json", type=Path, help="write the results here too, after each")
    options, results = parser.parse_args(), []

    def publish(result):
        print(result, flush=True)
        results.append(result)
        if options.json:
            options.json.write_text(json.dumps([asdict(each) for each in results], indent=1) + "\n")

    try:
        for result in jobs.run(
            options.names, options.emulate, options.requests, options.together, options.seconds
        ):
            publish(result)
    finally:
        for result in list(jobs.summary(results)):
            publish(result)


if __name__ == "__main__":
    main()
