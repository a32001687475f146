import gzip

import pytest

import planner
from planner import InputError
from tests.support.traces import tiny
from tests.support.training import residual_training

CLEAN = "id,lower,upper,size\na,0,2,4096\nb,1,3,3000\nc,2,4,2048\n"


@pytest.fixture
def read(tmp_path):
    def load(data):
        (tmp_path / "t.dat").write_bytes(data.encode() if isinstance(data, str) else data)
        return planner.load(tmp_path / "t.dat")

    return load


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        gzip.compress(CLEAN.encode()),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace("4096", "4096,0"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "   "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace("id,lower,upper,size", "ID,Lower,UPPER, Size"),
        CLEAN.replace("4096", "4096.0").replace("3000", "3E+03"),
        CLEAN.replace("a,", '"a",').replace("2048", '"2048"'),
        "Buffers of my model, by size\n\n" + CLEAN,
        CLEAN.replace(",", " | "),
        CLEAN.replace(",", ",\t"),
        CLEAN.replace(",", ";").replace("size", "size;remark, if any"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "size,upper,id,lower\n4096,2,a,0\n3000,3,b,1\n2048,4,c,2\n",
        "id,start,end,size\na,0,1,4096\nb,1,2,3000\nc,2,3,2048\n",
        "id,lower,upper,size,hint,gaps,layer\na,0,2,4096,0,,x\nb,1,3,3000,,,y\nc,2,4,2048,,,z\n",
    ],
    ids=range(23),
)
def test_as_people_save_it(read, data):
    b = read(data).buffers
    rows = zip(b.ids, b.start, b.end, b.size, strict=True)
    assert list(rows) == [("a", 0, 2, 4096), ("b", 1, 3, 3000), ("c", 2, 4, 2048)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("name", ["€uro", "größe", "“é”"])
def test_an_id_keeps_its_letters_however_late_it_comes(read, encoding, name):
    rows = "".join(f"b{row},0,1,8\n" for row in range(20_000))
    assert read(f"{CLEAN}{rows}{name},0,1,8\n".encode(encoding)).buffers.ids[-1] == name


def test_offsets_and_alignment_are_honoured(read):
    trace = read("id,lower,upper,size,offset,alignment\na,0,2,3,,64\nb,0,2,3,1,\n")
    assert planner.solve(trace).offset.tolist() == [64, 1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("4096", '"4,096"', "line 2: size '4,096' is ambiguous"),
        ("4096", "4.096", "line 2: size '4.096' is ambiguous"),
        ("4096", "4,096", "line 2: 5 values for 4 columns; does a number have a thousands"),
        ("4096", "1.05E+06", "line 2: size '1.05E+06' may have been rounded"),
        ("3000", "-3000", "line 3: buffer 'b': size -3000 is negative"),
        ("3000", "9" * 25, "line 3: size '9999999999999999999999999' overflows"),
        ("3000", "2.5", "line 3: size '2.5' is not a whole number"),
        ("3000", "", "line 3: size is missing"),
        ("c,2,4", "a,2,4", "line 4: buffer 'a': this id is repeated"),
        ("c,2,4", ",2,4", "line 4: id is missing"),
        ("c,2,4", "\nc,4,2", "line 5: buffer 'c': its lifetime [4, 2) is empty"),
        (",4,2048\n", "", "line 4: the row is cut off"),
        ("2048\n", "2048\nTotal,3,9,9144\n", "line 5: 'Total' is the sum of the rows above"),
        ("size", "sise", "line 1: unknown column 'sise'; did you mean 'size'?"),
        ("size", "x", "line 1: there is no 'size' column"),
        ("size\na,0,2,4096", "size,gaps\na,0,2,4096,0-1", "line 2: the 'gaps' column is not"),
    ],
)
def test_a_bad_row_names_its_line(read, old, new, message):
    with pytest.raises(InputError) as raised:
        read(CLEAN.replace(old, new))
    assert message in str(raised.value)


@pytest.mark.parametrize(("trace", "budget"), [(tiny(), None), (residual_training(20), "60%")])
def test_a_plan_as_csv_is_a_solved_problem(tmp_path, trace, budget):
    plan = planner.solve(trace, "dtr" if budget else "pack", budget)
    planner.save(plan, tmp_path / "plan.csv", trace=trace)
    solved = planner.load(tmp_path / "plan.csv")
    assert solved.buffers.offset.tolist() == plan.offset.tolist()
    assert planner.solve(solved).peak_bytes == plan.peak_bytes
