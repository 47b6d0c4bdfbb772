"""The tables and plots of `adaptation_study.py`, from the scores in its output directory."""

import json
from pathlib import Path

import numpy as np
from common import format_markdown_table
from matplotlib.figure import Figure

INNER_STEPS = 3
TRANSFER_DOMAINS = {"Haze": "Swarm", "Swarm": "Haze", "KITTI": "Sintel", "Sintel": "KITTI"}
METHOD_LABELS = {"start": "Pretrained", "tuned": "Fine-tuned", "first": "Meta-trained"}
INITIALIZATIONS = "weak", "strong"
# By (initialization, domain, training pair count, method), then by test set: "errors" is the
# domain itself, and "elsewhere" is its entry of `TRANSFER_DOMAINS`.
type CaseKey = tuple[str, str, int, str]
type Scores = dict[CaseKey, dict[str, np.ndarray]]


def read_scores(directory: Path) -> Scores:
    """Returns the (splits, steps + 1) mean endpoint errors of each case and test set."""
    cases: dict[CaseKey, dict[str, list[np.ndarray]]] = {}
    for path in sorted((directory / "scores").glob("*.json")):
        initialization, domain, train_count, _, method = path.stem.split("-")
        case_errors = cases.setdefault((initialization, domain, int(train_count), method), {})
        for name, rows in json.loads(path.read_text()).items():
            if name != "core_seconds":
                case_errors.setdefault(name, []).append(np.mean(rows, 0))
    return {
        key: {name: np.array(rows) for name, rows in case_errors.items()}
        for key, case_errors in cases.items()
    }


def select_before_and_after(errors: np.ndarray, method: str) -> list[np.ndarray]:
    """Returns the errors before and after adaptation.

    As in the paper, fine-tuning may stop at its best step.
    """
    best_step = 1 + errors[:, 1 : INNER_STEPS + 1].mean(0).argmin()
    final_step = best_step if method == "tuned" and best_step > 1 else INNER_STEPS
    return [errors[:, 0], errors[:, final_step]]


def format_cell(values: np.ndarray, sign: str = "") -> str:
    return f"{values.mean():{sign}.3f} ({values.std(ddof=1):.3f})"


def format_section(title: str, header: list[str], rows: list[list[str]]) -> str:
    return f"## {title}\n\n{format_markdown_table(header, rows)}\n"


def format_score_sections(scores: Scores, domains: list[str]) -> list[str]:
    def format_method_cells(initialization: str, domain: str, train_count: int = 20) -> list[str]:
        columns = [
            column
            for method in METHOD_LABELS
            for key in [(initialization, domain, 20 if method == "start" else train_count, method)]
            for column in select_before_and_after(scores[key]["errors"], method)
        ]
        return [*map(format_cell, columns), format_cell(columns[2] - columns[5], "+")]

    def format_transfer_row(domain: str) -> list[str]:
        test_domain, cells = TRANSFER_DOMAINS[domain], []
        for method, index in (("tuned", 0), ("first", 1)):
            transferred, in_domain = (
                select_before_and_after(scores["weak", source, 20, method][test_set], method)[index]
                for source, test_set in ((domain, "elsewhere"), (test_domain, "errors"))
            )
            cells += [format_cell(transferred), format_cell(transferred - in_domain, "+")]
        pretrained_errors = scores["weak", test_domain, 20, "start"]["errors"][:, 0]
        return [f"{domain} to {test_domain}", format_cell(pretrained_errors), *cells]

    def format_order_row(initialization: str) -> list[str]:
        first_order, second_order = (
            select_before_and_after(scores[initialization, "Haze", 20, method]["errors"], method)
            for method in ("first", "second")
        )
        gain = format_cell(first_order[1] - second_order[1], "+")
        return [initialization, *map(format_cell, first_order + second_order), gain]

    header = [name + suffix for name in METHOD_LABELS.values() for suffix in ("", "\\*")] + ["Gain"]
    train_counts = sorted({train_count for _, _, train_count, _ in scores})
    return [
        format_section(
            "Methods",
            ["Domain, start", *header],
            [
                [f"{domain}, {initialization}", *format_method_cells(initialization, domain)]
                for domain in domains
                for initialization in INITIALIZATIONS
            ],
        ),
        format_section(
            "Labelled pairs",
            ["Labels", *header],
            [[str(count), *format_method_cells("weak", "Haze", count)] for count in train_counts],
        ),
        format_section(
            "Across domains",
            ["Trained, tested", "Pretrained", "Fine-tuned", "Gap", "Meta-trained\\*", "Gap"],
            [format_transfer_row(name) for name in domains if TRANSFER_DOMAINS[name] in domains],
        ),
        format_section(
            "First and second order",
            ["Start", "First", "First\\*", "Second", "Second\\*", "Gain"],
            [format_order_row("weak")],
        ),
    ]


def plot_steps(scores: Scores, domains: list[str], path: Path) -> None:
    figure = Figure((2.8 * len(domains), 4.6), layout="constrained")
    labels = METHOD_LABELS | {"second": "Meta-trained, second order"}
    for row, initialization in zip(figure.subplots(2, len(domains)), INITIALIZATIONS, strict=True):
        for axes, domain in zip(row, domains, strict=True):
            for method, label in labels.items():
                if case_scores := scores.get((initialization, domain, 20, method)):
                    axes.plot(case_scores["errors"].mean(0), ".-", label=label)
            axes.set_title(f"{domain}, {initialization} start", fontsize=10)
            axes.locator_params("x", integer=True)
    figure.supxlabel("Inner steps", fontsize=10)
    figure.supylabel("Endpoint error (px)", fontsize=10)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=90)


def plot_errors(directory: Path, domains: list[str], path: Path) -> None:
    """Plots the error maps of each domain's first test pair, for the weak initialization."""
    titles = "Frame 1", "Pretrained", "Pretrained*", "Meta-trained", "Meta-trained*"
    maps = [
        [np.load(directory / f"maps/weak-{domain}-20-0-{name}.npz") for name in ("start", "first")]
        for domain in domains
    ]
    aspects = [np.divide(*pair[0]["frame"].shape[:2]) for pair in maps]
    figure = Figure((11, 2.0 * sum(aspects) + 0.35 * len(domains) + 0.3), layout="constrained")
    grid = figure.subplots(len(domains), 5, height_ratios=aspects)
    for row, domain, (pretrained, meta_trained) in zip(grid, domains, maps, strict=True):
        errors = [*pretrained["errors"], *meta_trained["errors"]]
        row[0].imshow(pretrained["frame"].clip(0, 1))
        row[0].set_title(f"{domain}: {titles[0].lower()}", fontsize=9)
        for axes, title, error in zip(row[1:], titles[1:], errors, strict=True):
            image = axes.imshow(
                error,
                "magma",
                vmin=0,
                vmax=np.nanquantile(errors[0], 0.95),
                interpolation="nearest",
            )
            axes.set_title(f"{title}: {np.nanmean(error):.2f} px", fontsize=9)
        for axes in row:
            axes.set_axis_off()
        figure.colorbar(image, ax=row, label="px", pad=0.01, aspect=10)
    figure.savefig(path, dpi=80)


def write_findings(directory: Path) -> str:
    """Writes findings.md and the plots into `directory`, and returns the Markdown."""
    scores = read_scores(directory)
    domains = [domain for domain in TRANSFER_DOMAINS if ("weak", domain, 20, "start") in scores]
    plot_steps(scores, domains, directory / "steps.png")
    plot_errors(directory, domains, directory / "errors.png")
    rate_rows = [
        [
            path.stem,
            *(f"{json.loads(path.read_text())[name]:g}" for name in ("inner", "tuned", "first")),
        ]
        for path in sorted((directory / "rates").glob("*.json"))
    ]
    rate_section = format_section(
        "Learning rates", ["Start", "Inner", "Fine-tuning", "Outer"], rate_rows
    )
    text = "\n".join([*format_score_sections(scores, domains), rate_section])
    (directory / "findings.md").write_text(text, "utf-8")
    return text
