"""A small project on an adapter's engine."""

from tests.support.samples import TABLE
from tests.support.servers import engines_toml


def shop(project, db, more=""):
    db.put("orders", {"id": [1]})
    sources = f"sources: [{{name: raw, schema: {db.schema}, tables: [{{name: orders}}]}}]"
    project.env = "prod"
    return project.write(
        {
            "pipelines.toml": engines_toml(db=db.table)
            + f'[projects.shop]\npath = "shop"\nschema = "{db.schema}_out"\n'
            + f'[streams."db/{db.schema}/orders"]\n{more}',
            "shop/dbt_project.yml": "name: shop\nprofile: shop\n",
            "shop/models/sources.yml": sources,
            "shop/models/Mart.sql": TABLE + "select count(*) as n from {{ source('raw', 'orders') }}",
        }
    )
