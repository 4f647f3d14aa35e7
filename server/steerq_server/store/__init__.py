"""Tables, migrations, the read and the write, and the embedded Postgres."""
