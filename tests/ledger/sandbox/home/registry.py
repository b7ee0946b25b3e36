"""The packages `one` and `two` for every tool, as files that a plain web server can serve."""

import hashlib
import io
import json
import tarfile
import zipfile

ADDRESS = "127.0.0.1:8080"


def fill(folder):
    files = {"cargo/config.json": json.dumps({"dl": f"http://{ADDRESS}/cargo/{{crate}}.crate"})}
    for name in ("one", "two"):
        for layout in (_python, _npm, _cargo, _go, _maven):
            files |= layout(name)
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content.encode() if isinstance(content, str) else content)


def _python(name):
    info = f"{name}-1.0.dist-info"
    files = {
        f"{name}.py": f"print('{name}')",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD"))
    return {f"simple/{name}/{name}-1.0-py3-none-any.whl": _zip(files)}


def _npm(name):
    about = {"name": name, "version": "1.0.0"}
    files = {"package.json": json.dumps(about), "index.js": f"console.log('{name}')"}
    archive = _tar("package", files)
    dist = {
        "tarball": f"http://{ADDRESS}/npm/{name}.tgz",
        "shasum": hashlib.sha1(archive).hexdigest(),
    }
    listing = {"dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": about | {"dist": dist}}}
    return {f"npm/{name}": json.dumps({"name": name} | listing), f"npm/{name}.tgz": archive}


def _cargo(name):
    manifest = f'[package]\nname = "{name}"\nversion = "1.0.0"\n'
    files = {"Cargo.toml": manifest, "src/lib.rs": f'pub const NAME: &str = "{name}";'}
    archive = _tar(f"{name}-1.0.0", files)
    entry = {"name": name, "vers": "1.0.0", "deps": [], "features": {}, "yanked": False}
    entry["cksum"] = hashlib.sha256(archive).hexdigest()
    return {f"cargo/3/{name[0]}/{name}": json.dumps(entry), f"cargo/{name}.crate": archive}


def _go(name):
    module = f"example.test/{name}"
    files = {"go.mod": f"module {module}\n", "a.go": f'package {name}\nconst Name = "{name}"\n'}
    return {
        f"go/{module}/@v/list": "v1.0.0\n",
        f"go/{module}/@v/v1.0.0.info": '{"Version": "v1.0.0"}',
        f"go/{module}/@v/v1.0.0.mod": files["go.mod"],
        f"go/{module}/@v/v1.0.0.zip": _zip({f"{module}@v1.0.0/{p}": t for p, t in files.items()}),
    }


def _maven(name):
    place = f"maven/sample/{name}/1/{name}-1"
    pom = (
        "<project><modelVersion>4.0.0</modelVersion><groupId>sample</groupId>"
        f"<artifactId>{name}</artifactId><version>1</version><packaging>pom</packaging></project>"
    )
    return {
        f"{place}.pom": pom,
        f"{place}.pom.sha1": hashlib.sha1(pom.encode()).hexdigest(),
        f"{place}.jar": _zip({name: ""}),
    }


def _zip(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return data.getvalue()


def _tar(top, files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for path, text in files.items():
            entry = tarfile.TarInfo(f"{top}/{path}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return data.getvalue()
