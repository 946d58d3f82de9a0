"""Office files, saved to bytes and changed inside."""

import io
import re
import zipfile


def saved(document):
    file = io.BytesIO()
    document.save(file)
    return file.getvalue()


def edited(data, part, pattern, replacement):
    """The file with a pattern replaced in one part, or in all of them if `part` is empty."""
    file, changes = io.BytesIO(), 0
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            content = old.read(name)
            if part in ("", name):
                content, count = re.subn(pattern.encode(), replacement.encode(), content)
                changes += count
            new.writestr(name, content)
    assert changes
    return file.getvalue()
