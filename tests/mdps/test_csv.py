import csv
import io
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wqljax as wq
from tests.mdps.reference import dense_task, outcomes_of
from tests.support import ROOT
from wqljax.mdps.io.csv import MAX_BYTES

EXAMPLE = ROOT / "examples" / "machine_repair.csv"
TEXT = EXAMPLE.read_text()
HEADER = "state,action,next_state,probability,reward\n"
SEMICOLONS = TEXT.replace(",", ";")


@pytest.fixture
def read(tmp_path):
    def from_text(text, **options):
        file = tmp_path / EXAMPLE.name
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return wq.FiniteMDP.from_csv(file, **options)

    return from_text


def each_row(change):
    return "\n".join(",".join(change(line.split(","))) for line in TEXT.splitlines())


def test_the_example_has_its_known_values():
    mdp = wq.FiniteMDP.from_csv(EXAMPLE, discount=0.95)
    assert (mdp.name, mdp.horizon, mdp.action_names) == ("machine_repair", 100, ("run", "service"))
    assert mdp.state_names == ("new", "worn", "failing", "scrapped")
    assert_array_equal(mdp.terminal, [0, 0, 0, 1])
    assert_array_equal(mdp.initial, [1, 0, 0, 0])
    solution = wq.solve(mdp)
    assert_allclose(solution.v, [142.521008, 132.436975, 108.829754, 0], atol=5e-7)
    assert_array_equal(solution.policy[:3], [0, 1, 1])


def test_a_printed_task_shows_its_typos(read):
    typos = TEXT.replace("run,scrapped", "run,scraped").replace("new,service", "nwe,service")
    assert str(read(typos)).endswith("start=['new'], terminal=['scraped'], never_reached=['nwe'])")
    many = HEADER + "".join(f"a,x,{n},0.04,0\n" for n in range(25))
    assert str(read(many)).endswith("'18', '19', and 5 more])")


SAME_TASK = {
    "decimal commas": SEMICOLONS.replace(".", ","),
    "quoted decimal commas": each_row(lambda row: [f' "{x.replace(".", ",")}" ' for x in row]),
    "tabs": TEXT.replace(",", "\t"),
    "headings": TEXT.replace(HEADER, "From,ACTION,Next State,Prob.,Reward (€)\n"),
    "spaces": TEXT.replace(",", " \u00a0, \u200b"),
    "byte-order mark and Windows": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "old Mac": TEXT.replace("\n", "\r"),
    "blank rows": "\n" + TEXT.replace("\n", "\n,,,,\n  \n"),
    "titles": 'sep=;\n"Repairs, by state";;\nState;Q3\n\n' + SEMICOLONS,
    "column order": each_row(reversed),
    "extra columns": each_row(lambda row: ["", *row, "p", '"a note,\nin two lines"', ""]),
    "trailing separators": HEADER + TEXT.removeprefix(HEADER).replace("\n", ",\n"),
    "percentages": re.sub(r"0\.(\d),", r"\g<1>0%,", TEXT),
    "fractions": re.sub(r"0\.(\d),", r"\1/10,", TEXT),
    "minus signs": TEXT.replace("-", "−"),
}


@pytest.mark.parametrize("form", SAME_TASK)
def test_every_way_to_save_it_gives_the_same_task(form, read):
    assert read(SAME_TASK[form])._describe() == read(TEXT)._describe()


def test_letter_case_is_ignored_with_a_warning_and_the_commonest_spelling_is_kept(read):
    with pytest.warns(UserWarning, match="read 'Worn' as 'worn' and 'RUN' as 'run'") as caught:
        mdp = read(TEXT.replace("worn", "Worn", 2).replace("run", "RUN", 1))
    assert caught[0].filename == __file__
    assert mdp._describe() == read(TEXT)._describe()


def test_names_are_never_numbers_or_missing_values(read):
    names = ["NA", "007", "7", "7.0", "nan", "None", "TRUE", "1e3", "a, b", "café"]
    rows = "".join(f'"{name}",null,cafe\u0301,1,0\n' for name in names)
    mdp = read(HEADER + rows)
    assert (mdp.state_names, mdp.action_names) == (tuple(names), ("null",))


def test_a_pair_with_no_rows_is_illegal_and_repeated_rows_are_outcomes(read):
    mdp = read(HEADER + "a,x,b,0.25,-1\nb,y,a,1,-3\na,x,b,0.5,-2\na,x,b,0.25,-1", discount=0.5)
    assert_array_equal(mdp.available, [[1, 0], [0, 1]])
    assert outcomes_of(mdp, 0, 0) == {(1, -1): 0.5, (1, -2): 0.5}
    assert_allclose(wq.solve(mdp).v, [-4, -5])


def test_the_optional_columns(read):
    text = HEADER.strip() + ",Reward SD,Done\na,x,a,0.5,1,2.5,\na,x,a,0.5,3,,TRUE"
    mdp = read(text, discount=0.5)
    assert_array_equal(mdp._reward_std, [2.5, 0])
    assert_allclose(wq.solve(mdp).v, [2 / (1 - 0.25)])


@pytest.mark.parametrize(
    ("heading", "meant"),
    [
        ("rewards_std", "reward_std"),
        ("Std. dev.", "reward_std"),
        ("terminal", "terminated"),
        ("Is terminal?", "terminated"),
    ],
)
def test_a_column_that_may_be_an_optional_one_is_not_dropped_silently(heading, meant, read):
    message = f"the column '{heading}' is not read; did you mean '{meant}'?"
    with pytest.warns(UserWarning, match=re.escape(message)) as caught:
        read(f"{HEADER.strip()},{heading}\na,x,a,1,1,1")
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("initial", "expected"),
    [
        (None, [1, 0, 0]),
        (" idle", [0, 0, 1]),
        (0, [0, 1, 0]),
        ({"2": 0.25, "Idle": 0.75}, [0.25, 0, 0.75]),
        ([0, 0.5, 0.5], [0, 0.5, 0.5]),
    ],
)
def test_the_start_is_the_first_state_or_is_named(initial, expected, read):
    mdp = read(HEADER + "2,x,Idle,1,0\n0,x,2,1,0\nIdle,x,0,1,0", initial=initial)
    assert_array_equal(mdp.initial, expected)


def test_an_unknown_start_is_refused(read):
    with pytest.raises(ValueError, match="unknown initial state 'worm'; did you mean 'worn'"):
        read(TEXT, initial="worm")


@pytest.mark.parametrize(
    ("separator", "probability", "reward", "expected"),
    [
        (",", "1", "1.234", 1.234),
        (",", "1.0", "1,234", 1234),
        (",", "1,0", "1,234", 1.234),
        (";", "1,0", "1.234", 1234),
        (";", "1,000", "-1,234", -1.234),
        (";", "1.0", "1.234", 1.234),
        (";", "1", "0,125", 0.125),
        (";", "1", "1.234.567", 1234567),
        (";", "1", "-1\u202f234,5 €", -1234.5),
        (";", "1", "1’234.5", 1234.5),
        (",", "1", "12,34,567", 1234567),
        (",", "100 %", "($1,234.50)", -1234.5),
        (",", "1", "$ (3)", -3),
        (",", "1", "-£.5", -0.5),
        (",", "1", "12.5-", -12.5),
        (",", "1", "+1.5E+03", 1500),
        (";", "1", "1,5E-03", 0.0015),
    ],
)
def test_numbers_as_spreadsheets_write_them(separator, probability, reward, expected, read):
    row = ["a", "x", "a", f'"{probability}"', f'"{reward}"']
    mdp = read(HEADER.replace(",", separator) + separator.join(row))
    assert outcomes_of(mdp, 0, 0) == {(0, expected): 1}


@pytest.mark.parametrize(
    "cell", ["nan", "inf", "#DIV/0!", "-", ".", "1_0", "1,2,3", "1 2", "--1", "(-1)", "1/0", "10²"]
)
def test_what_is_not_a_number_is_refused(cell, read):
    with pytest.raises(ValueError, match=re.escape(f"row 2: the reward '{cell}' is not a number")):
        read(f'{HEADER}a,x,a,1,"{cell}"')


MISTAKES = {
    "found no header": "",
    "found no header: one of the first 100 rows": TEXT.removeprefix(HEADER),
    "in row 2, has no column 'reward'; it has 'state', ": "T\n" + TEXT.replace("reward", "cost"),
    "has 2 reward columns": HEADER.strip() + ",Reward\n",
    "no rows below the header": HEADER + ",,,,\n",
    "row 7: the reward is empty": f'"Two\nlines"\n\n{HEADER}"a\nb",x,a,1,0\n\n,,,,\nb,x,a,1',
    "row 13: the next_state is empty": TEXT + "Total,,,6,-36",
    "row 2: the state 'a\\x00' has a NUL": HEADER + "a\0,x,a,1,0",
    "row 2: the probability '70' is not between 0 and 1; a percentage": TEXT.replace("0.7", "70"),
    "row 3: the probability '-0.3' is not between 0 and 1": TEXT.replace("0.3", "-0.3"),
    "row 2: the reward '1e999' is not between": HEADER + "a,x,a,1,1e999",
    "row 2: the reward_std '-1' is not": HEADER.strip() + ",reward_std\na,x,a,1,0,-1",
    "row 2: the terminated 'soon' must be": HEADER.strip() + ",terminated\na,x,a,1,0,soon",
    "row 2: the reward '1,234' could be 1234 or 1.234; write": HEADER + 'a,x,a,1,"1,234"',
    "row 2: the reward '1.234' could be": (HEADER + "a,x,a,1,1.234").replace(",", ";"),
    "row 4: the reward '4.000' could be": SEMICOLONS.replace("0.7", "0,7").replace(";4", ";4.000"),
    "row 11 has 6 cells, but the header has 5": TEXT.replace("12.5", "12,5"),
    "row 2 has 7 cells, but the header has 6": HEADER.strip() + ",note\na,x,a,1,1,234,",
    "row 2 has a quote that is never": HEADER.strip() + ',note\na,x,b,1,0,"so\nb,x,a,1,0,\n',
    "rows 5 and 6: the probabilities of state 'worn', action 'run' sum to 0.9, not 1": (
        TEXT.replace("0.6", "0.5")
    ),
    "sum to 0.999, not 1; if they were rounded": HEADER + "a,x,a,0.333,0\n" * 3,
    "rows 2, 3, 4, 5, 6, 7, 8 and 13 more: ": HEADER + "a,x,a,1,0\n" * 20,
    "sum to 2, not 1; 'Aa' and 'AA' are one name": HEADER + "Aa,x,b,1,0\nAA,x,b,1,0",
    "row 3 is not UTF-8 text; save the file as CSV": TEXT.replace("worn", "usé").encode("cp1252"),
    "row 1 is not UTF-8": TEXT.encode("utf-16"),
    "has 1,048,577 lines; the limit is 1,048,576": "\r\n" * 1_048_577,
    "2,000 states and 2,000 actions make 4,000,000 pairs; the limit is 2,000,000": (
        HEADER + "".join(f"{n},{n},0,1,0\n" for n in range(2_000))
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_with_its_file_and_row(message, read):
    with pytest.raises(ValueError, match=rf"machine_repair\.csv: .*{re.escape(message)}"):
        read(MISTAKES[message])


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as stream:
        stream.truncate(MAX_BYTES + 1)
    with pytest.raises(ValueError, match="larger than the limit of 64 MB"):
        wq.FiniteMDP.from_csv(tmp_path / "huge.csv")


@pytest.mark.parametrize("seed", range(9))
def test_a_random_task_keeps_its_values_in_any_order_of_rows_and_columns(seed, read):
    task, random = dense_task(seed), np.random.default_rng(seed)
    task.rewards *= 1e5
    separator, marks = ",;\t"[seed % 3], str.maketrans(".,", [".,", ",.", ", "][seed // 3])
    rows = [
        [
            f"s{s}",
            f"a{a}",
            f"s{t}",
            f"{task.transitions[s, a, t]:.14%}",
            f"{task.rewards[s, a, t]:,}",
        ]
        for s, a, t in random.permutation(np.argwhere(task.transitions[:-1]))
    ]
    text, order = io.StringIO(), random.permutation(5)
    csv.writer(text, delimiter=separator).writerows(
        [row[place].translate(marks) for place in order]
        for row in [HEADER.strip().split(","), *rows]
    )
    mdp = read(text.getvalue(), discount=task.discount)
    states = [int(name[1:]) for name in mdp.state_names]
    assert_allclose(wq.solve(mdp).v, task.optimal_q().max(axis=1)[states], rtol=1e-9)
