"""A pickle names the private module of each class and function in it. These old names lead to the present ones."""

import sys

from microdl._ops import creation, legacy, random, sampling, sparse

sys.modules |= {
    "microdl._creation": creation,
    "microdl._legacy": legacy,
    "microdl._random": random,
    "microdl._sampling": sampling,
    "microdl._sparse": sparse,
}
