from steerq_server.rules.session import Session
from steerq_server.store.records import decode_session, encode_session
from steerq_server.store.records_pb2 import SessionRecord

OTHER_THAN_DEFAULT = {str: "x", bool: True, int: 1}


def test_every_field_of_a_session_record_is_read_and_written_again():
    record = SessionRecord()
    parts = [record, record.config, record.run, record.hold]
    for part in parts:
        for field in part.DESCRIPTOR.fields:
            if type(field.default_value) in OTHER_THAN_DEFAULT:
                setattr(part, field.name, OTHER_THAN_DEFAULT[type(field.default_value)])
    assert len(record.ListFields()) == len(SessionRecord.DESCRIPTOR.fields)

    session = decode_session(Session(("tenant", "chat")), 1, record.SerializeToString())
    assert SessionRecord.FromString(encode_session(session)) == record
