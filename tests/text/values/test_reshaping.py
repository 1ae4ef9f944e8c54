"""Splitting compound cells, turning a table upright, and frames."""

import datetime
from pathlib import Path

import pyarrow as arrow
import pyarrow.parquet as parquet
import pytest

from normkit.errors import OptionError
from normkit.text.values import Settings, normalize_frame, normalize_table

SIDEWAYS = "Model,A,B,C\nReleased,5 May 2020,1 June 2021,2 July 2022\nMass,1 kg,2 kg,500 g\n"
UPRIGHT = "Model,Released,Mass (kg)\nA,2020-05-05,1\nB,2021-06-01,2\nC,2022-07-02,0.5\n"


@pytest.mark.parametrize(
    ("cells", "header", "rows"),
    [
        ("Ann (NZ)|Bo Li (CN)|Cy", "c,c_1,c_2", "Ann (NZ),Ann,NZ|Bo Li (CN),Bo Li,CN|Cy,,"),
        ("Tea / 2kg|Oat-milk / 1kg", "c,c_1,c_2 (kg)", "Tea / 2kg,Tea,2|Oat-milk / 1kg,Oat-milk,1"),
        ("3-1|0-2", "c,c_1,c_2", "3-1,3,1|0-2,0,2"),
        ("1 x 2 x 3", "c,c_1,c_2,c_3", "1 x 2 x 3,1,2,3"),
    ],
)
def test_parts_get_columns_of_their_own_once(values, cells, header, rows):
    once = values("c\n" + cells.replace("|", "\n") + "\n", "--split c --header-row 1")[1]
    assert once.splitlines() == [header, *rows.split("|")]
    assert values(once, "--split c")[1] == once


def test_a_part_takes_settings_and_a_column_without_a_shape_is_refused(values):
    table = "n,c\n1,Tea (2 kg)\n2,Oats (1 kg)\n"
    assert values(table, "--split c --unit c_2=g")[1].endswith("Oats (1 kg),Oats,1000\n")
    status, _, report = values(table, "--split n")
    assert status == 1
    assert "do not share a shape" in report


def test_splitting_keeps_the_types_of_parquet(command):
    table = arrow.table({"x": arrow.array([19.99], "float32"), "c": ["Tea (2)"]})
    parquet.write_table(table, "in.parquet")
    assert command("text values in.parquet --split c -o out.parquet")[0] == 0
    result = parquet.read_table("out.parquet")
    assert result.select(["x", "c"]).equals(table)
    assert result["c_2"].to_pylist() == [2]


def test_a_table_on_its_side_is_reported_and_turned_when_asked(values):
    assert "--transpose" in values(SIDEWAYS)[2]
    assert values(SIDEWAYS, "--transpose auto")[1] == UPRIGHT
    assert values(UPRIGHT, "--transpose auto")[1] == UPRIGHT
    assert values("a,b\nx,1\n", "--transpose always --kind x=code")[1] == "a,x\nb,1\n"


def test_a_second_header_is_no_reason_to_turn_a_table(values):
    table = "team,a,b\nunit,won,lost\nx,1,2\ny,3,4\nz,5,6\n"
    assert values(table, "--transpose auto")[1] == table


def test_a_pandas_frame_keeps_its_index_and_its_other_columns():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(
        {
            "day": ["31/01/2024", "01/02/2024", "n/a"],
            "mass": ["1 kg", "500 g", "2 kg"],
            "member": ["yes", "Y", "no"],
            "note": ["N/A", "fine", None],
            "hired": ["03/15/65", "04/20/68", None],
            "score": pandas.array([19.99, 1, None], "Float32"),
        },
        index=["a", "b", "c"],
    )
    before = frame.copy()
    with pytest.warns(UserWarning, match="'hired': left unchanged"):
        result = normalize_frame(frame, columns={"mass": Settings(unit="g")})
    assert frame.equals(before)
    assert result[["hired", "score"]].equals(frame[["hired", "score"]])
    assert result["mass (g)"].to_dict() == {"a": 1000, "b": 500, "c": 2000}
    assert result["day"].dt.month.dropna().tolist() == [1, 2]
    assert result["member"].tolist() == [True, True, False]
    assert result["note"].isna().tolist() == [True, False, True]
    assert normalize_frame(result, notify=lambda _: None).equals(result)
    with pytest.raises(OptionError, match="normalize_frame"):
        normalize_table(frame, Path("out.csv"))


def test_a_polars_frame_comes_back_as_one():
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame({"who": ["Ann (5 May 2020)", "Bo (1 June 2021)"], "fee": ["$5", "-"]})
    result = normalize_frame(frame, split=["who"])
    assert result.columns == ["who", "fee ($)", "who_1", "who_2"]
    assert result.row(1) == ("Bo (1 June 2021)", None, "Bo", datetime.date(2021, 6, 1))
