"""Data in memory, and a built dataset, with a bucket as the output or the source."""

import pytest

import prep
from tests.support.corpus import jsonl, sentences, texts_of

pytestmark = pytest.mark.interop

TEXTS = sentences(200)
KEYS = {"shard.source_mb": 0.004, "source.val_fraction": 0}


def test_a_pool_is_built_from_memory_into_a_bucket_and_read_from_there(s3_client, tmp_path):
    s3_client.create_bucket(Bucket="pools")
    pool = "s3://pools/corpus/pool"
    built = prep.build(TEXTS, pool, tokenizer="bytes", set=KEYS, executor="ray", workers=2)
    assert built.version == prep.build(TEXTS, tmp_path / "a", tokenizer="bytes", set=KEYS).version
    assert not s3_client.list_objects_v2(Bucket="pools", Prefix="corpus/pool/tmp/").get("Contents")
    prep.build(f"{pool}@{built.version}", tmp_path / "b", executor="ray", workers=2)
    prep.build(pool, tmp_path / "c", set={"clean.strip": True})
    assert (texts_of(tmp_path / "b"), texts_of(tmp_path / "c")) == (
        TEXTS,
        [t.strip() for t in TEXTS],
    )

    s3_client.put_object(Bucket="pools", Key="corpus/new.jsonl", Body=jsonl(["beside the pool"]))
    prep.build("s3://pools/corpus", tmp_path / "d", tokenizer="bytes", set=KEYS)
    assert texts_of(tmp_path / "d") == ["beside the pool"]
