{{ config(
    materialized='incremental',
    unique_key=['flight_date', 'origin'],
    event_time='flight_date',
    begin='2013-01-01',
    meta={'pipelines_window': 'day', 'pipelines_window_until': '2013-02-01'},
) }}

select
    flight_date,
    origin,
    count(*) as flights,
    max(arrival_delay_minutes) as longest_delay_minutes
from {{ ref('fct_flights') }}
{% if model.batch %}
-- Each day is a window of its own, and is built again when one of its flights comes late or is corrected.
where flight_date >= '{{ model.batch.event_time_start.date() }}'
    and flight_date < '{{ model.batch.event_time_end.date() }}'
{% else %}
where flight_date < '2013-02-01'
{% endif %}
group by flight_date, origin
