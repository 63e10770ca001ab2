CREATE SCHEMA rw_catalog;
GRANT USAGE ON SCHEMA rw_catalog TO PUBLIC;
SET search_path = rw_catalog;

-- What a PostgreSQL table or view stands for.
CREATE TABLE marks (
  id int PRIMARY KEY, kind text, definition text, ready_at timestamptz, created_at timestamptz, broken boolean);

CREATE VIEW rw_users AS SELECT oid::int AS id, rolname::text AS name, rolsuper AS is_super FROM pg_roles;

CREATE VIEW rw_schemas AS
SELECT oid::int AS id, nspname::text AS name, nspowner::int AS owner
FROM pg_namespace WHERE nspname !~ '^pg_(toast|temp)';

CREATE VIEW objects AS
SELECT c.oid::int AS id, relname::text AS name, coalesce(kind, 'table') AS kind, relnamespace::int AS schema_id,
  relowner::int AS owner, definition, relacl::text[] AS acl
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace LEFT JOIN marks ON id = c.oid::int
WHERE relkind IN ('r', 'v') AND nspname NOT IN ('pg_catalog', 'information_schema', 'rw_catalog');

CREATE VIEW rw_relations AS
SELECT id, name, replace(kind, 'connector ', '') AS relation_type, schema_id, owner, definition, acl FROM objects
UNION ALL
SELECT -id, name, 'source', schema_id, owner, definition, acl FROM objects WHERE kind = 'connector table';

CREATE VIEW rw_depend AS
SELECT DISTINCT ev_class::int AS objid, refobjid::int AS refobjid
FROM pg_depend d JOIN pg_rewrite r ON r.oid = d.objid JOIN marks ON id = ev_class::int
WHERE classid = 'pg_rewrite'::regclass AND refclassid = 'pg_class'::regclass AND ev_class <> refobjid;

CREATE VIEW rw_columns AS
SELECT id AS relation_id, attname::text AS name, attnum::int AS position, false AS is_hidden,
  EXISTS (SELECT FROM pg_index WHERE indrelid = attrelid AND indisprimary AND attnum = ANY(indkey)) AS is_primary_key,
  coalesce(
    (SELECT obj_description(oid, 'pg_type') FROM pg_type WHERE oid = atttypid AND typname ~ '^own_'),
    replace(format_type(atttypid, NULL), 'text', 'character varying')) AS data_type
FROM objects JOIN pg_attribute ON attrelid = id::oid WHERE attnum > 0 AND NOT attisdropped;

CREATE VIEW columns AS -- in place of information_schema's
SELECT s.name AS table_schema, o.name AS table_name, c.name AS column_name, position AS ordinal_position, data_type
FROM rw_columns c JOIN objects o ON o.id = relation_id JOIN rw_schemas s ON s.id = schema_id;

CREATE VIEW rw_sinks AS
SELECT id, name, schema_id, definition,
  CASE WHEN definition ~* 'append-only|format\s+plain' THEN 'SINK_TYPE_APPEND_ONLY' ELSE 'SINK_TYPE_UPSERT' END AS sink_type
FROM objects WHERE kind = 'sink';

CREATE VIEW rw_ddl_progress AS
SELECT id::bigint AS ddl_id, definition AS ddl_statement,
  round(100 * extract(epoch FROM now() - created_at) / extract(epoch FROM ready_at - created_at), 2) || '%' AS progress
FROM marks WHERE ready_at > now() AND EXISTS (SELECT FROM pg_class WHERE oid = id);

-- RisingWave's figures move with every write. These move with the rows, as PostgreSQL's own come late.
CREATE FUNCTION figure(target int, total text) RETURNS bigint LANGUAGE plpgsql STRICT STABLE SECURITY DEFINER AS $$
DECLARE found bigint;
BEGIN
  EXECUTE format('SELECT %s FROM %s t', total, target::regclass) INTO found;
  RETURN found;
EXCEPTION WHEN OTHERS THEN
  RETURN NULL;
END $$;

CREATE VIEW rw_table_stats AS
SELECT id, figure(id, 'count(*)') AS total_key_count, 0::bigint AS total_key_size,
  figure(id, 'sum(hashtext(t::text))') AS total_value_size
FROM objects WHERE kind IN ('table', 'connector table', 'materialized view');

CREATE TABLE rw_functions (id int, name text, schema_id int);
CREATE TABLE rw_secrets (LIKE rw_functions);
CREATE TABLE rw_connections (LIKE rw_functions);

-- An insert replaces the row that has its primary key.
CREATE FUNCTION overwrite() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
  PERFORM pg_advisory_xact_lock(TG_RELID::bigint);
  EXECUTE format('DELETE FROM %s WHERE %s', TG_RELID::regclass, TG_ARGV[0]) USING NEW;
  RETURN NEW;
END $$;

CREATE FUNCTION mark(target regclass, kind text, definition text, backfill float) RETURNS int LANGUAGE plpgsql AS $$
DECLARE same_key text;
BEGIN
  INSERT INTO rw_catalog.marks VALUES (target::int, kind, definition, now() + backfill * interval '1s', now());
  SELECT string_agg(format('%1$I = ($1).%1$I', attname), ' AND ') INTO same_key
  FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY(indkey)
  WHERE indrelid = target AND indisprimary;
  IF same_key IS NOT NULL THEN
    EXECUTE format(
      'CREATE TRIGGER overwrite BEFORE INSERT ON %s FOR EACH ROW EXECUTE FUNCTION rw_catalog.overwrite(%L)', target, same_key);
  END IF;
  RETURN target::int;
END $$;

GRANT ALL ON ALL TABLES IN SCHEMA rw_catalog TO PUBLIC;
