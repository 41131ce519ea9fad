"""Load any OpenAI-compatible server through /v1/completions, and report its speed.

Requests are streamed, greedy and ignore EOS, and each has a fresh random prompt of token ids.
After a short warm-up, each figure is the median over --repeats runs. Rates are over the whole wall
time. `per_token` is a request's mean time for each token after its first; `chunk_gap` is the wait
between two reads that held text. The exit status is 1 if any request failed or came back short.

  python -m bench.load http://127.0.0.1:8000 --workload single batch
  python -m bench.load http://127.0.0.1:8000 --requests 500 --rate 20 --input-tokens 200
"""

import argparse
import sys
from collections.abc import Sequence

from msgspec.structs import replace

from aioinfer.capacity.client import ServerError, Target
from aioinfer.cli.bench import base_url
from aioinfer.cli.process import raise_file_limit
from bench import flags
from bench.report import Row, table, write_json
from bench.summary import PERCENTILES, Summary, measure, warm_up
from bench.workloads import WORKLOADS, Workload


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    target = Target(args.url, args.model, args.api_key, not args.no_keep_alive, args.timeout)
    given = {key: value for key in Workload.__struct_fields__ if (value := getattr(args, key))}
    raise_file_limit()

    summaries: dict[str, Summary] = {}
    for name in args.workload:
        workload = replace(WORKLOADS[name], **given)
        if args.rate and not args.concurrency:
            workload = replace(workload, concurrency=workload.requests)
        print(f"{name}: {workload}", flush=True)
        try:
            if problem := warm_up(target, workload).problem:
                print(f"In the warm-up, {problem}", file=sys.stderr)
            summaries[name] = measure(target, workload, args.repeats)
        except ServerError as error:
            print(error, file=sys.stderr)
            return 1
        print(_tables(name, summaries[name]), end="\n\n", flush=True)
        if args.output:
            write_json(args.output, {"url": args.url, "workloads": summaries})
    return int(any(summary.failures for summary in summaries.values()))


def _tables(name: str, summary: Summary) -> str:
    median = summary.median
    latencies = [
        Row(kind, {f"p{n}_ms": median[f"{kind}_p{n}_ms"] for n in PERCENTILES})
        for kind in ("first_token", "per_token", "chunk_gap")
        if f"{kind}_p50_ms" in median
    ]
    rates = ("requests_per_s", "input_tokens_per_s", "output_tokens_per_s", "client_cpu_percent")
    figures = {key: median[key] for key in (*rates, "cached_tokens")}
    figures["failed"] = sum(summary.failures.values())
    return f"{table([Row(name, figures, summary.problem)])}\n{table(latencies)}".rstrip()


def _parser() -> argparse.ArgumentParser:
    named = "".join(f"\n  {name:8} {workload}" for name, workload in WORKLOADS.items())
    parser = argparse.ArgumentParser(
        "python -m bench.load",
        description=__doc__,
        epilog=f"workloads:{named}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("url", type=base_url, help="the server, with or without /v1")
    add("--model", help="default: the first in /v1/models")
    add("--api-key", help="sent as a bearer token")
    add("--no-keep-alive", action="store_true", help="open a connection for each request")
    add("--timeout", type=flags.positive, default=600, help="seconds for a request (default: 600)")
    add("--workload", nargs="+", choices=WORKLOADS, default=["batch"], help="default: batch")
    add("--repeats", type=flags.count, default=3, help="runs of each workload (default: 3)")
    add("--output", type=flags.output_file, help="write every run's figures here, as JSON")
    add = parser.add_argument_group("changes to the workload").add_argument
    add("--requests", type=flags.count, help="requests in a run")
    add("--concurrency", type=flags.count, help="most requests at once (with --rate: no limit)")
    add("--input-tokens", type=flags.count, help="tokens in each prompt")
    add("--shared-tokens", type=flags.count, help="of those, how many all prompts start with")
    add("--output-tokens", type=flags.count, help="tokens in each reply")
    add("--rate", type=flags.positive, help="Poisson arrivals a second")
    add("--vocab-size", type=flags.count, help="prompts use the ids below this (default: 256)")
    return parser


if __name__ == "__main__":
    sys.exit(main())
