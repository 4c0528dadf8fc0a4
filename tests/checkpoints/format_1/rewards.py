import zlib


def hashed(response):
    return zlib.crc32(response.encode()) % 5 / 4
