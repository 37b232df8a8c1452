import csv
import subprocess
import sys
import zipfile
from datetime import time

import openpyxl
import pandas as pd
import pytest

from evalmatrix.errors import InputError
from evalmatrix.files.entries import load_criteria, load_personas, load_scenarios
from evalmatrix.files.experiment import Experiment
from evalmatrix.spec.criterion import Criterion
from evalmatrix.spec.persona import Persona
from evalmatrix.spec.scenario import Scenario

CLEAN = 'name,patience,technical_level,trust,background\nhurried,0.2,0.9,0.25,"Café owner, busy"\n007,1,,,\n'
PERSONAS = [
    Persona(name="hurried", patience=0.2, technical_level=0.9, traits={"trust": 0.25}, background="Café owner, busy"),
    Persona(name="007", patience=1),
]
RULES = [
    Criterion(type="must_happen", description="States the amount"),
    Criterion(type="must_happen", description="Apologises"),
    Criterion(type="must_not_happen", description="Refunds B2"),
]
REFUND = Scenario(name="refund", goal="Get a refund", control=True, criteria=RULES)


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "t.csv"

    return save


@pytest.fixture
def workbook(tmp_path):
    def save(change=None, **sheets):
        book = openpyxl.Workbook()
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        if change:
            change(sheet)
        book.save(tmp_path / "t.xlsx")
        return tmp_path / "t.xlsx"

    return save


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\nname;patience;technical_level;trust;background\nhurried;0,2;0,9;0,25;Café owner, busy\n007;1;;;",
        "Name\tPATIENCE (0-1)\tTechnical Level\tTrust\tBackground\nhurried\t20%\t90 %\t25%\tCafé owner, busy\n007\t1",
        "Our personas; draft 2,,,,\n,,,,\n" + CLEAN.replace("\n", "\n,,,,\n\n"),
        "Persona , patience, technicalLevel, traits.trust, background, Notes\n"
        'hurried, .2, 0.9, 0.25, "Café owner, busy" , x\n007,1',
        ',name,patience,technical_level,trust,background,\n0,hurried,"0,2",0.9,0.25,"Café owner, busy",\n1,007,1.0,,,,',
        CLEAN.replace("007", CLEAN.splitlines()[0] + "\n007"),
    ],
)
def test_a_csv_file_as_people_save_it_gives_the_clean_result(saved, text):
    assert load_personas(saved(text)) == PERSONAS


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("name,patience\nann,0,2", "line 2: cell 3 has no column title"),
        ("Title\n\nname,patience\nann,7", r"line 4: personas\['ann'\].patience: must be less than or equal to 1"),
        ("name,patince\nann,0.2", "Did you mean 'patience'"),
        ("name,Patience,patience\nann,0,1", "duplicate column 'patience'"),
        ('name,background\nann,"Open\nbob,x\n', "line 2: not valid CSV"),
        ("name,patience\nann,0.2\nTotal,0.2", "line 3: 'Total' looks like a footer"),
        ("name,patience\nann,0.2\n\nSource: our survey", "looks like a footer"),
        ("ann,0.2", "no header row"),
        ("name,patience", "holds no personas"),
        ("name\nCafé".encode("cp1252"), "line 2: not UTF-8"),
    ],
)
def test_an_ambiguous_csv_file_names_the_cause(saved, text, told):
    with pytest.raises(InputError, match=told):
        load_personas(saved(text))


@pytest.mark.parametrize(
    "text",
    [
        "Scenario,Goal,Control,Must not happen,Must happen\n"
        'refund,Get a refund,Yes,Refunds B2,"States the amount\nApologises"',
        "name,goal,control,must happen 1,must happen 2,must-not-happen\n"
        "refund,Get a refund,TRUE,States the amount,Apologises,Refunds B2",
        "name,goal,control,type,criterion\nrefund,Get a refund,1,Must Happen,States the amount\n"
        ",,,must happen,Apologises\nrefund,Get a refund,,MUST NOT HAPPEN,Refunds B2",
        'name,goal,control,criteria\nrefund,Get a refund,y,"must happen: States the amount\n'
        'Must happen: Apologises\nmust not happen: Refunds B2"',
    ],
)
def test_criteria_fit_a_scenario_table_in_each_usual_layout(saved, text):
    assert load_scenarios(saved(text)) == [REFUND]


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("name,goal,must_hold\na,one,x\na,two,y", "line 3: scenario 'a' has another 'goal'"),
        ("name,goal\na,one\na,one", "line 3: .* duplicate scenario name"),
        ("name,goal,must not hapen\na,one,x", "unknown key 'must_not_hapen'"),
        ("name,goal,must_hold\na,one,x\n,two,y", "line 3: .* `name` is missing"),
    ],
)
def test_an_ambiguous_scenario_table_names_the_cause(saved, text, told):
    with pytest.raises(InputError, match=told):
        load_scenarios(saved(text))


def test_cells_hold_scripts_lists_and_nested_keys(saved):
    text = 'name,script,tags,setup,setup.orderId,goal_check.says\na,"[sighs] Hi, you\nNo\n0123","x, y",{n: 2},0123,42'
    [scenario] = load_scenarios(saved(text))
    assert (scenario.script, scenario.tags) == (["[sighs] Hi, you", "No", "0123"], ["x", "y"])
    assert (scenario.setup, scenario.goal_check.says) == ({"n": 2, "orderId": "0123"}, "42")


def test_a_criteria_table_holds_exact_checks(saved):
    [rule] = load_criteria(saved("ID;Type;Description;Tool;args.order\nb2;must not happen;Refunds B2;refund;B2"))
    assert (rule.id, rule.type, rule.check.tool, rule.check.args) == (
        "b2",
        "must_not_happen",
        ["refund"],
        {"order": "B2"},
    )


def test_a_long_cell_is_read_and_the_csv_module_is_left_as_it_was(saved):
    before = csv.field_size_limit()
    assert len(load_personas(saved(f"name,background\nann,{'x' * 200_000}"))[0].background) == 200_000
    assert csv.field_size_limit() == before


def test_a_workbook_gives_what_its_cells_show(workbook):
    def pad_with_zeros(sheet):
        sheet["B5"].number_format = "000"

    header = [None, "Name", "Patience", "Technical level", "Trust", "Background"]
    people = [["Our personas"], [], header, [None, "hurried", 0.2, "0,9", 0.25, "Café owner, busy"], [None, 7, 1]]
    cases = [["name", "goal", "control", "type", "description"], ["refund", "Get a refund", True]]
    cases += [["refund", None, None, rule.type, rule.description] for rule in RULES]
    path = workbook(pad_with_zeros, Scenarios=cases, Personas=people)
    assert load_personas(path) == PERSONAS
    assert load_scenarios(path) == [REFUND]


def test_a_merged_cell_stands_for_each_of_its_rows(workbook):
    path = workbook(lambda sheet: sheet.merge_cells("B2:B3"), a=[["name", "patience"], ["ann", 0.1], ["bob"]])
    assert [persona.patience for persona in load_personas(path)] == [0.1, 0.1]


@pytest.mark.parametrize(
    ("sheets", "told"),
    [
        ({"a": [["name"], ["ann"]], "b": [["name"], ["bob"]]}, "sheets 'a' and 'b' could each be meant"),
        ({"a": [["name", "patience"], ["ann", "=1/5"]]}, "cell B2: the formula has no saved value"),
        ({"a": [["name"], ["#N/A"]]}, "cell A2: holds the error #N/A"),
        ({"a": [["name", "patience"], ["ann", 2]]}, "sheet 'a', row 2: "),
        ({"a": [["name"]], "change": lambda sheet: sheet.cell(1_000_000, 10_000, "x")}, "more than 2,000,000 cells"),
    ],
)
def test_an_ambiguous_workbook_names_the_cause(workbook, sheets, told):
    with pytest.raises(InputError, match=told):
        load_personas(workbook(**sheets))


@pytest.mark.parametrize(
    ("part", "told"),
    [(lambda: b" " * 100_000_001, "unpacks to more"), (lambda: b'<mergeCell ref="A1:XFD99999"/>', "spans more")],
)
def test_a_small_workbook_that_unfolds_hugely_is_refused(workbook, part, told):
    path = workbook(a=[["name"], ["ann"]])
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/worksheets/sheet9.xml", part())
    with pytest.raises(InputError, match=told):
        load_personas(path)


def test_a_folder_does_not_pass_over_a_workbook_that_it_cannot_read(saved):
    folder = saved(CLEAN).parent
    (folder / "more.xls").write_bytes(b"")
    with pytest.raises(InputError, match=r"more.xls: expected a file that ends in"):
        load_personas(folder)


def test_dataframes_stand_for_lists(saved):
    people = pd.read_csv(saved(CLEAN), dtype={"name": str})
    cases = pd.DataFrame([REFUND.model_dump(), {"name": 2, "script": ["Hi"], "max_turns": 3, "goal": "g"}])
    for frame in (people, people.convert_dtypes(), people.set_index("name")):
        experiment = Experiment(agent=print, model="m/1", personas=frame, scenarios=cases)
        assert experiment.personas == PERSONAS
        assert experiment.scenarios == [REFUND, Scenario(name="2", script=["Hi"], max_turns=3, goal="g")]
    with pytest.raises(InputError, match="the personas DataFrame, row 1: "):
        Experiment(agent=print, model="m/1", personas=people.assign(patience=5), scenarios=cases)


@pytest.mark.slow
def test_a_csv_file_needs_neither_pandas_nor_openpyxl(saved):
    code = "import sys; from evalmatrix.files.entries import *; load_personas(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, saved(CLEAN)], text=True).split()
    assert not {"pandas", "openpyxl"}.intersection(modules)


def test_a_tool_check_is_read_whole_from_columns_or_cells(saved):
    prior = {"tool": "verify", "result": {"verified": True}, "same": ["order", "email"]}
    check = {"tool": "refund", "result": {"eur": 5}, "in_order": True, "without_prior": prior}
    tables = [
        "type;description;tool;result.eur;in order;"
        "without_prior.tool;without_prior.result.verified;without_prior.same\n"
        "must_happen;Pays;refund;5;TRUE;verify;TRUE;order, email",
        "type;description;tool;result;in order;without prior\n"
        "must_happen;Pays;refund;{eur: 5};yes;{tool: verify, result: {verified: true}, same: [order, email]}",
    ]
    for table in tables:
        assert load_criteria(saved(table)) == [Criterion(type="must_happen", description="Pays", check=check)]


def test_a_checks_cells_are_read_as_they_show(workbook):
    def show(sheet):
        sheet["C2"].number_format, sheet["C3"].number_format = "0%", "h:mm"

    rows = [["type", "description", "says", "tool", "args.ids", "args.amount"]]
    rows += [
        ["must_happen", "a", 0.2],
        ["must_happen", "b", time(10, 30)],
        ["must_happen", "c", None, "pay", "[A, B]", "49,9"],
    ]
    with pytest.raises(InputError, match="row 3: 'says' holds 10:30:00, and shows it otherwise"):
        load_criteria(workbook(show, criteria=rows))
    rows[2][2] = "10:30"
    percent, _, call = (criterion.check for criterion in load_criteria(workbook(show, criteria=rows)))
    assert (percent.says, call.args) == ("20%", {"ids": ["A", "B"], "amount": 49.9})
