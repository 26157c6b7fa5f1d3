import pytest

from tests.isolation.frameworks.tensorflow.cells import assert_same

pytestmark = pytest.mark.core


def test_every_kind_of_table_keeps_its_contents(tf_nb):
    assert_same(
        tf_nb,
        r"""
        import os
        L, keys = tf.lookup, tf.constant(["a", "b", "zz"])
        initializer = L.KeyValueTensorInitializer(["a", "b"], tf.constant([1, 2], tf.int64))
        tf.io.write_file("words", "b\na\n")
        from_file = L.TextFileInitializer("words", tf.string, -2, tf.int64, -1)
        tables = [
            L.StaticHashTable(initializer, -1),
            L.StaticHashTable(from_file, -1, experimental_is_anonymous=True),
            L.StaticVocabularyTable(initializer, 3),
            L.experimental.MutableHashTable(tf.string, tf.float32, [0.0, 0.0]),
            L.experimental.DenseHashTable(tf.string, tf.int64, -1, "", "$"),
        ]
        tables[3].insert(["a"], [[1.0, 2.0]])
        tables[4].insert(["a", "b"], tf.constant([5, 6], tf.int64))
        tables[0].note = "mine"
        look = tf.function(lambda: [table.lookup(keys) for table in tables])
        print(look())
        ---
        print(L.StaticHashTable(from_file, -1).lookup(keys))
        os.remove("words")
        del from_file
        tables[4].remove(keys[:1])
        ---
        print([(table.lookup(keys), table.size()) for table in tables], look(), tables[0].note)
        print(L.StaticHashTable(initializer, -1).lookup(keys))
        """,
    )


def test_generators_continue_and_the_global_one_stays_global(tf_nb):
    assert_same(
        tf_nb,
        """
        own = tf.random.Generator.from_seed(1)
        shared = tf.random.get_global_generator()
        shared.reset_from_seed(2)
        draw = tf.function(lambda: own.normal([]))
        print(draw(), shared.normal([]))
        ---
        print(tf.random.get_global_generator().normal([]), own.normal([]))
        ---
        print(draw(), shared.normal([]), shared is tf.random.get_global_generator())
        ---
        print(tf.random.get_global_generator().normal([]))
        """,
    )
