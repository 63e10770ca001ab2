version: 2

models:
  - name: fct_flights
    description: One row per flight, as last reported. Late reports and corrections are merged in.
    config:
      event_time: flight_date
    columns:
      - name: flight_id
        data_tests: [unique, not_null]
      - name: revision
        description: The revision of the report that this row reflects.
      - name: flight_date
        description: The scheduled day of departure, in New York.
      - name: carrier
        data_tests:
          - relationships:
              arguments: { to: ref('airlines'), field: carrier }
      - name: airline
        description: The airline's name when the flight was reported.
      - name: arrival_delay_minutes
        description: Negative if early. Null unless the flight arrived.
      - name: updated_at
        description: When that report landed.

  - name: january_delays
    description: Each airport's flights and longest delay on each day of January 2013, with a partition for each day.

  - name: airport_departures
    description: Each airport's departures by day, for a live operations board.
    columns:
      - name: airport
        data_tests: [not_null]
      - name: left_late
        description: Flights that left 15 minutes or more behind schedule.
