"""`rl evolve`."""

import argparse
import importlib.util
import shlex
import sys
from typing import TYPE_CHECKING

from .arguments import add_no_code, check_no_code, count, require_algorithm_first

if TYPE_CHECKING:
    from ..evolution import Population

_USAGE = """rl evolve ALGORITHM --env ID [--population N] [--steps N] [--out FOLDER] [--SETTING VALUE ...]
       rl evolve --resume FOLDER [--steps TOTAL] [--parallel N]
       rl evolve --plot FOLDER [--out FILE]"""


def evolve(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.usage = _USAGE
    add_no_code(parser)
    flags = {word.partition("=")[0] for word in arguments}
    if "--resume" in flags:
        _resume(parser, arguments)
    elif "--plot" in flags:
        _plot(parser, arguments)
    else:
        _start(parser, arguments)


def _start(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("algorithm", help="One of `rl list`; `rl evolve ppo --help` lists the settings.")
    parser.add_argument(
        "--out", metavar="FOLDER", help="The folder to create. (default: runs/evolve-ALGORITHM-ENV-N)"
    )
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings. Flags beat it.")
    require_algorithm_first(parser, arguments)

    from ..config.flags import parse_with_settings
    from ..config.registry import find
    from ..evolution import Population
    from ..evolution.config import with_evolution

    options, overrides = parse_with_settings(parser, arguments, with_evolution(find(arguments[0]).Config))
    check_no_code(options, options.config, overrides.get("init_from"))
    _run(Population.create(options.algorithm, out=options.out, config=options.config, **overrides))


def _resume(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("--resume", metavar="FOLDER", help="Go on with the population in this folder.")
    parser.add_argument("--steps", type=count, metavar="TOTAL", help="A new total for each member.")
    parser.add_argument("--parallel", type=count, metavar="N", help="Another number of workers.")
    options = parser.parse_args(arguments)
    check_no_code(options, options.resume)

    from ..evolution import Population

    _run(Population.load(options.resume, steps=options.steps, parallel=options.parallel))


def _plot(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("--plot", metavar="FOLDER", help="Draw this population, which may still be running.")
    parser.add_argument("--out", metavar="FILE", help="A .png or .svg file. (default: FOLDER/lineage.png)")
    options = parser.parse_args(arguments)
    check_no_code(options, options.plot)

    from ..evolution import Population

    print(f"Wrote {Population.load(options.plot).plot(options.out)}")


def _run(population: "Population") -> None:
    print(
        f"Evolving {population.config.population} of {population.name} in {population.path}", file=sys.stderr
    )
    fittest = population.run().fittest
    print(f"The population took {population.total_steps:,} steps in {len(population.history)} generations.")
    genes = ", ".join(f"{name} {value}" for name, value in fittest.genes.items())
    print(f"The fittest member, {fittest.name}, has fitness {fittest.fitness:,.2f}: {genes}")
    if importlib.util.find_spec("matplotlib"):
        print(f"Lineage: {population.plot()}")
    else:
        folder = shlex.quote(str(population.path))
        print(f"To draw the lineage: pip install matplotlib; rl evolve --plot {folder}")
    print(f"To evaluate: rl eval {shlex.quote(str(population.best))}")
