"""Seeds as spreadsheets and editors save them."""

import pytest

from pipelines.core.errors import EngineError
from pipelines.tools.dbt.seeds import tidy_seed
from tests.support import servers
from tests.support.checked import Mart

LOADABLE = {
    "mixed": 'id,city\r\n1,Paris\n2,"Os\n\nlo"\r\n',
    "blanks": '\n\nid,city\n1,Paris\n  \n\n2,"Os\n\nlo"\n\n\t\n',
    "marked": '\ufeff\r\nid,city\r\n1,Paris\r\n2,"Os\n\nlo"',
}


@pytest.mark.parametrize("engine_type", ["duckdb", "postgres"])
def test_blank_lines_and_mixed_line_ends_load_as_a_clean_file_does(project, tmp_path, engine_type):
    with servers.database(engine_type, tmp_path) as engine:
        mart = Mart(project, engine).dbt({f"seeds/{name}.csv": "" for name in LOADABLE})
        for name, text in LOADABLE.items():
            (project.root / f"dbt/seeds/{name}.csv").write_bytes(text.encode())
        assert project.sync().ok
        for name, text in LOADABLE.items():
            assert mart.sql(f"select id, city from mart.{name} order by id") == [
                (1, "Paris"),
                (2, "Os\n\nlo"),
            ]
            assert (project.root / f"dbt/seeds/{name}.csv").read_bytes() == text.encode()

        mart.dbt({"seeds/mixed.csv": "id;city\n3;Rome\n"})
        assert 'Set `delimiter: ";"`' in project.sync().failed["db/mart/mixed"]
        assert mart.ids("mixed") == [1, 2]
        mart.dbt({"seeds/seeds.yml": "seeds: [{name: mixed, config: {delimiter: ';'}}]"})
        assert project.sync().ok
        assert mart.ids("mixed") == [3]
        project.close()


@pytest.mark.parametrize(
    ("text", "delimiter", "cause"),
    [
        ("id;price\n1;2,50\n", ",", 'delimiter: ";"'),
        ('"id"\t"city"\n1\tParis\n', ",", r'delimiter: "\t"'),
        ("id|city\n1|Paris\n", ",", 'delimiter: "|"'),
        ("id,city\n1,Paris\n", ";", 'delimiter: ","'),
        ("sep=;\nid;city\n1;Paris\n", ",", "is not a header"),
        ("Cities,\n,\nid,city\n1,Paris\n", ",", "'Cities,', is not a header"),
        ("Cities\n\nid,city\n1,Paris\n", ",", "'Cities', is not a header"),
        (",\nid,city\n1,Paris\n", ",", "is not a header"),
        ("id,city\n1,Par\udce9s\n", ",", "not UTF-8"),
        ("", ",", "it is empty"),
        ("Cities\nid;city\n1;Paris\n", ",", "'Cities', is not a header"),
        ("Cities\n\nid\tcity\n1\tParis\n", ",", "'Cities', is not a header"),
        ("Cities,May 2024,\n,,\nid,city,size\n1,Paris,2\n", ",", "is not a header"),
        ("Saved May 1, 2024\nid,city,size\n1,Paris,2\n", ",", "is not a header"),
        ("id;Price, EUR\n1;2,50\n", ",", 'delimiter: ";"'),
    ],
)
def test_a_file_that_dbt_would_misread_is_refused(tmp_path, text, delimiter, cause):
    (file := tmp_path / "cities.csv").write_text(text, errors="surrogateescape")
    with pytest.raises(EngineError, match=r"cities\.csv") as error:
        tidy_seed(file, delimiter, tmp_path / "copy.csv")
    assert cause in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        "id,city\r\n1,Paris\r\n2,Oslo",
        "city\nParis\n\nOslo; Norway\n",  # the blank line is a NULL
        '"either|or"\nyes\n',
        "either|or\nyes\n",
        ",city\n0,Paris\n",  # as pandas writes its index
        "id,\n1,\n",
        "tags\na;b\nc;d\n",
        "id,city,\n1,Paris,\n2,Oslo,\n",
        "id,a|b\n1,2|3\n",
        "id,city\n,\n1,Paris\n",
    ],
)
def test_a_file_that_dbt_reads_rightly_is_left_alone(tmp_path, text):
    (file := tmp_path / "cities.csv").write_bytes(text.encode())
    assert tidy_seed(file, ",", tmp_path / "copy.csv") is False
    assert not (tmp_path / "copy.csv").exists()
