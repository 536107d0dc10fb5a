"""The presentation state keeps the image's overlays, shutter and grayscale transformations."""

import io
import re
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from pydicom import dcmread, dcmwrite, uid
from pydicom.pixels import pack_bits

import factories as make
from kneemetry.imaging import Series, read_studies
from kneemetry.reports import encode
from reports.test_validity import RGB, validate_files

pytestmark = [
    pytest.mark.needs("dciodvfy", "dcmpschk", "dcmp2pgm", "dcmpsmk"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]

SHAPE = (450, 150)
WINDOW = {"WindowCenter": 1500, "WindowWidth": 3000}
RECTANGLE = {
    "ShutterLeftVerticalEdge": 10,
    "ShutterRightVerticalEdge": 140,
    "ShutterUpperHorizontalEdge": 20,
    "ShutterLowerHorizontalEdge": 430,
}
CIRCLE = {"CenterOfCircularShutter": [225, 75], "RadiusOfCircularShutter": 200}
POLYGON = {"VerticesOfThePolygonalShutter": [1, 75, 450, 1, 450, 150]}


def build_marker(offset=0, shape=SHAPE):
    """Return a binary mask of the letter L."""
    marker = np.zeros(shape, np.uint8)
    marker[10 + offset : 40 + offset, 10:14] = marker[36 + offset : 40 + offset, 10:30] = 1
    return marker


def add_overlay(image, group, planes, *, embedded=False):
    rows, columns = planes.shape[-2:]
    elements = {0x10: ("US", rows), 0x11: ("US", columns), 0x40: ("CS", "G"), 0x50: ("SS", [1, 1])}
    if embedded:
        elements |= {0x100: ("US", 16), 0x102: ("US", 15)}
        pixel_data = (image.pixel_array | planes.astype(np.uint16) << 15).tobytes()
        make.set_attributes(image, PixelData=pixel_data, BitsStored=12, HighBit=11)
    else:
        elements |= {0x100: ("US", 1), 0x102: ("US", 0), 0x3000: ("OW", pack_bits(planes))}
    if planes.ndim == 3:
        elements |= {0x15: ("IS", len(planes)), 0x51: ("US", 1)}
    for element, (vr, value) in elements.items():
        image.add_new((group, element), vr, value)
    return image


def build_lut(first_input=0, bit_depth=16, entry_count=3200, vr="OW", *, packed=False, **attributes):
    """Return a LUT item with a gamma curve, which is distinguishable from any window."""
    entries = (np.linspace(0, 1, entry_count) ** 0.4 * (2**bit_depth - 1)).astype("u1" if packed else "<u2")
    item = make.build_dataset(**attributes)
    item.add_new("LUTDescriptor", "SS" if first_input < 0 else "US", [entry_count % 2**16, first_input, bit_depth])
    item.add_new("LUTData", vr, entries.tobytes() if vr == "OW" else entries.tolist())
    return item


def encode_states(directory, images, build_report=make.build_leg_report):
    """Write and read `images`, then return their validated presentation states."""
    paths = make.save_datasets(images, directory / "images")
    series = read_studies(paths)[0][0].series[0]
    state_paths = make.save_datasets(encode(build_report(series), [series])[1:-1], directory / "states")
    validate_files(state_paths)
    return [dcmread(path) for path in state_paths]


def render_state(directory, state, image, frame=1):
    """Render `image` through `state` with DCMTK, which writes each overlay to a file and only lists geometric
    shutters.
    """
    image_path, state_path = make.save_datasets([image, state], directory)
    command = ["dcmp2pgm", "-v", "-f", str(frame), "-p", state_path, image_path, "image.pgm"]
    listing = subprocess.run(command, cwd=directory, capture_output=True, encoding="latin-1", check=True).stderr
    return SimpleNamespace(
        pixels=np.asarray(Image.open(directory / "image.pgm"), int),
        overlays=[np.asarray(Image.open(path)) > 0 for path in sorted(directory.glob("ovl_*.pgm"))],
        shutters=re.findall(r"(?:shutter:|Shutter presentation value:) (.*)", listing),
    )


def render_reference(directory, image):
    """Render `image` through the presentation state that DCMTK creates for it."""
    (image_path,) = make.save_datasets([image], directory)
    subprocess.run(["dcmpsmk", image_path, directory / "state.dcm"], check=True)
    return render_state(directory, dcmread(directory / "state.dcm"), image)


def list_references(state):
    return [item.ReferencedSOPInstanceUID for item in state.ReferencedSeriesSequence[0].ReferencedImageSequence]


@pytest.mark.parametrize("embedded", [False, True])
def test_a_side_marker_in_an_overlay_is_displayed(tmp_path, embedded):
    image = add_overlay(make.build_radiograph(), 0x6000, build_marker(), embedded=embedded)
    (state,) = encode_states(tmp_path, [image])
    np.testing.assert_array_equal(render_state(tmp_path / "rendered", state, image).overlays, [build_marker()])


def test_all_sixteen_overlay_groups_are_displayed(tmp_path):
    image, markers = make.build_radiograph(), [build_marker(20 * index) for index in range(16)]
    for index, marker in enumerate(markers):
        add_overlay(image, 0x6000 + 2 * index, marker)
    (state,) = encode_states(tmp_path, [image])
    np.testing.assert_array_equal(render_state(tmp_path / "rendered", state, image).overlays, markers)


def test_state_has_no_overlay_or_shutter_if_image_has_none(tmp_path):
    (state,) = encode_states(tmp_path, [make.build_radiograph()])
    assert [layer.GraphicLayer for layer in state.GraphicLayerSequence] == ["GUIDES", "LINES", "VALUES"]
    assert not [element for element in state if element.tag.group >= 0x6000 or "Shutter" in element.keyword]


def test_each_slice_displays_its_own_overlay_and_voi(tmp_path):
    images, markers = make.build_mr_series(), [build_marker(index, (128, 128)) for index in range(12)]
    for index, image in enumerate(images):
        add_overlay(image, 0x6000 + 2 * (index % 3), markers[index])
        voi = {"VOILUTSequence": [build_lut(100 * index)]} if index % 2 else WINDOW | {"WindowCenter": 200 * index}
        make.set_attributes(image, **voi)
    (state,) = encode_states(tmp_path, images, make.build_trochlea_report)
    referenced = [index for index, image in enumerate(images) if image.SOPInstanceUID in list_references(state)]
    assert referenced == [1, 6, 8]
    for index in referenced:
        rendered = render_state(tmp_path / f"rendered-{index}", state, images[index])
        np.testing.assert_array_equal(rendered.overlays, [markers[index]])
        np.testing.assert_array_equal(rendered.pixels, render_reference(tmp_path / str(index), images[index]).pixels)


def test_each_frame_keeps_its_own_voi(tmp_path):
    image = make.build_enhanced_mr(make.build_mr_series())
    for number, groups in enumerate(image.PerFrameFunctionalGroupsSequence, 1):
        voi = {"VOILUTSequence": [build_lut(number)]} if number == 2 else WINDOW | {"WindowCenter": number}
        groups.FrameVOILUTSequence = [make.build_dataset(**voi)]
    (state,) = encode_states(tmp_path, [image], make.build_trochlea_report)
    items = {item.ReferencedImageSequence[0].ReferencedFrameNumber: item for item in state.SoftcopyVOILUTSequence}
    assert {number: item.get("WindowCenter") for number, item in items.items()} == {2: None, 7: 7, 9: 9}
    assert items[2].VOILUTSequence[0].LUTDescriptor == [3200, 2, 16]


@pytest.mark.parametrize(
    "shutter",
    [
        {"ShutterShape": "RECTANGULAR", **RECTANGLE},
        {"ShutterShape": "CIRCULAR", **CIRCLE, "ShutterPresentationValue": 0x8000},
        {"ShutterShape": "POLYGONAL", **POLYGON},
        {"ShutterShape": ["RECTANGULAR", "CIRCULAR", "POLYGONAL"], **RECTANGLE, **CIRCLE, **POLYGON},
        {"ShutterShape": ["RECTANGULAR", "CIRCULAR"], **RECTANGLE, "RadiusOfCircularShutter": 200},
    ],
    ids=["rectangle", "circle", "polygon", "all", "incomplete circle"],
)
def test_a_geometric_shutter_is_kept(tmp_path, shutter):
    image = make.build_radiograph(**shutter)
    (state,) = encode_states(tmp_path, [image])
    expected = render_reference(tmp_path / "reference", image).shutters
    assert set(expected[:3]) != {"none"}
    assert render_state(tmp_path / "rendered", state, image).shutters == expected


@pytest.mark.parametrize(
    "shutter",
    [
        {"ShutterShape": "RECTANGULAR", **dict.fromkeys(RECTANGLE, 0)},
        {"ShutterShape": "CIRCULAR", **CIRCLE, "RadiusOfCircularShutter": 0},
        {"ShutterShape": "POLYGONAL", "VerticesOfThePolygonalShutter": [1, 1, 5, 5]},
        {"ShutterShape": "BITMAP", "ShutterOverlayGroup": 0x6000},
        {"ShutterShape": "OVAL", **RECTANGLE},
    ],
)
def test_malformed_shutter_is_omitted(tmp_path, shutter):
    (state,) = encode_states(tmp_path, [make.build_radiograph(**shutter)])
    assert "ShutterShape" not in state


@pytest.mark.parametrize(("shutter_group", "marker_group"), [(0x6000, 0x6002), (0x601E, 0x6002), (0x601E, 0x6000)])
def test_a_bitmap_shutter_is_applied_and_not_displayed_as_an_overlay(tmp_path, shutter_group, marker_group):
    mask = np.zeros(SHAPE, np.uint8)
    mask[300:] = 1
    shutter = {"ShutterShape": "BITMAP", "ShutterOverlayGroup": shutter_group, "ShutterPresentationValue": 0xFFFF}
    image = make.build_radiograph(WindowCenter=4000, WindowWidth=8000, **shutter)
    series = Series.from_datasets(add_overlay(add_overlay(image, marker_group, build_marker()), shutter_group, mask))
    state = make.round_trip_dataset(encode(make.build_leg_report(series), [series])[1])
    rendered = render_state(tmp_path / "rendered", state, image)
    np.testing.assert_array_equal(state.overlay_array(state.ShutterOverlayGroup), mask)
    assert rendered.shutters[-2:] == ["present", "0xffff"]
    if marker_group != 0x6000:  # dciodvfy and DCMTK's renderer look for a state's only overlay plane in group 6000.
        validate_files(make.save_datasets([state], tmp_path))
        assert (rendered.pixels[302:, 2:].min(), rendered.pixels[:300].max() < 128) == (255, True)
    np.testing.assert_array_equal(rendered.overlays, [build_marker()])


def test_a_shutter_in_the_functional_groups_is_kept(tmp_path):
    image = make.build_enhanced_mr(make.build_mr_series())
    image.SharedFunctionalGroupsSequence[0].FrameDisplayShutterSequence = [
        make.build_dataset(ShutterShape="CIRCULAR", **CIRCLE)
    ]
    (state,) = encode_states(tmp_path, [image], make.build_trochlea_report)
    assert (state.ShutterShape, state.RadiusOfCircularShutter) == ("CIRCULAR", 200)


def test_frames_with_their_own_bitmap_shutter_get_a_state_each(tmp_path):
    masks = np.stack([build_marker(index, (128, 128)) for index in range(12)])
    image = make.build_enhanced_mr(make.build_mr_series(), ShutterShape="BITMAP", ShutterOverlayGroup=0x6000)
    states = encode_states(tmp_path, [add_overlay(image, 0x6000, masks)], make.build_trochlea_report)
    np.testing.assert_array_equal([state.overlay_array(0x6000) for state in states], masks[[6, 8, 1]])


@pytest.mark.parametrize(
    ("attributes", "keyword"),
    [
        ({"ShutterShape": "CIRCULAR", **CIRCLE}, "ShutterShape"),
        ({"PresentationLUTShape": "INVERSE"}, "PresentationLUTShape"),
    ],
)
def test_a_slice_that_differs_in_a_shared_attribute_gets_its_own_state(tmp_path, attributes, keyword):
    images = make.build_mr_series()
    make.set_attributes(images[8], **attributes)
    shared_state, separate_state = encode_states(tmp_path, images, make.build_trochlea_report)
    assert list_references(separate_state) == [images[8].SOPInstanceUID]
    assert separate_state[keyword].value == attributes[keyword] != shared_state.get(keyword)


def test_a_colour_image_keeps_its_overlay_shutter_and_profile(tmp_path):
    attributes = {"SOPClassUID": uid.SecondaryCaptureImageStorage, "ICCProfile": b"profile "}
    image = make.build_radiograph(RGB, ShutterShape="CIRCULAR", **CIRCLE, **attributes)
    (state,) = encode_states(tmp_path, [add_overlay(image, 0x6000, build_marker())])
    assert (state[0x6000, 0x1001].value, state.RadiusOfCircularShutter) == ("OVERLAYS", 200)
    assert (state.ShutterPresentationColorCIELabValue, state.ICCProfile) == ([0, 0x8080, 0x8080], b"profile ")


TRANSFORMATIONS = {
    "VOI LUT": {"VOILUTSequence": [build_lut()]},
    "VOI LUT as US": {"VOILUTSequence": [build_lut(vr="US")]},
    "VOI LUT and window": {"VOILUTSequence": [build_lut(500), build_lut(0)], **WINDOW},
    "VOI LUT of 12 bits": {"VOILUTSequence": [build_lut(bit_depth=12)]},
    "VOI LUT of 9 bits": {"VOILUTSequence": [build_lut(bit_depth=9)]},
    "VOI LUT of 8 bits in words": {"VOILUTSequence": [build_lut(bit_depth=8)]},
    "VOI LUT of 8 bits packed": {"VOILUTSequence": [build_lut(bit_depth=8, packed=True)]},
    "VOI LUT of 65536 entries": {"VOILUTSequence": [build_lut(entry_count=2**16)]},
    "VOI LUT after a rescale": {"VOILUTSequence": [build_lut(-1000)], "RescaleSlope": 1, "RescaleIntercept": -1024},
    "VOI LUT on MONOCHROME1": {"VOILUTSequence": [build_lut()], "PhotometricInterpretation": "MONOCHROME1"},
    "both LUTs": {
        "ModalityLUTSequence": [build_lut(ModalityLUTType="US")],
        "VOILUTSequence": [build_lut(entry_count=2**16)],
    },
    "modality LUT of 8 bits": {
        "ModalityLUTSequence": [build_lut(bit_depth=8, ModalityLUTType="US")],
        "WindowCenter": 128,
        "WindowWidth": 256,
    },
    "X-ray modality LUT": {
        "SOPClassUID": uid.XRayRadiofluoroscopicImageStorage,
        "ModalityLUTSequence": [build_lut(ModalityLUTType="US")],
        **WINDOW,
    },
    "INVERSE on MONOCHROME2": {"PresentationLUTShape": "INVERSE", **WINDOW},
    "IDENTITY on MONOCHROME1": {
        "PresentationLUTShape": "IDENTITY",
        "PhotometricInterpretation": "MONOCHROME1",
        **WINDOW,
    },
}


@pytest.mark.parametrize("case", TRANSFORMATIONS)
def test_gray_levels_equal_those_of_the_state_that_dcmtk_makes(tmp_path, case):
    image = make.build_radiograph(**TRANSFORMATIONS[case])
    (state,) = encode_states(tmp_path, [image])
    expected = render_reference(tmp_path / "reference", image).pixels
    assert np.ptp(expected) > 40
    np.testing.assert_allclose(render_state(tmp_path / "rendered", state, image).pixels, expected, atol=1)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian])
def test_a_voi_lut_is_independent_of_the_transfer_syntax(syntax):
    expected = build_lut(-1000)
    image = make.build_radiograph(VOILUTSequence=[build_lut(-1000)], RescaleSlope=1, RescaleIntercept=-1024)
    if not syntax.is_little_endian:
        image.VOILUTSequence[0].LUTData = np.frombuffer(expected.LUTData, "<u2").byteswap().tobytes()
    image.file_meta.TransferSyntaxUID, file = syntax, io.BytesIO()
    dcmwrite(file, image, enforce_file_format=True)
    series = Series.from_datasets(dcmread(io.BytesIO(file.getvalue())))
    state = make.round_trip_dataset(encode(make.build_leg_report(series), [series])[1])
    assert list(state.SoftcopyVOILUTSequence[0].VOILUTSequence) == [expected]


@pytest.mark.parametrize("attributes", [{"LUTData": b"\0\0"}, {"LUTData": None}, {"LUTDescriptor": [3200, 0, 0]}])
def test_a_malformed_voi_lut_falls_back_to_the_window(tmp_path, attributes):
    (state,) = encode_states(
        tmp_path, [make.build_radiograph(VOILUTSequence=[make.set_attributes(build_lut(), **attributes)], **WINDOW)]
    )
    (item,) = state.SoftcopyVOILUTSequence
    assert (item.WindowCenter, "VOILUTSequence" in item) == (1500, False)


@pytest.mark.parametrize(("function", "width"), [("SIGMOID", 3000), ("LINEAR_EXACT", 3000), ("LINEAR_EXACT", 0.5)])
def test_the_voi_lut_function_is_kept(tmp_path, function, width):
    (state,) = encode_states(
        tmp_path, [make.build_radiograph(WindowCenter=1500, WindowWidth=width, VOILUTFunction=function)]
    )
    (item,) = state.SoftcopyVOILUTSequence
    assert (item.WindowCenter, item.WindowWidth, item.VOILUTFunction) == (1500, width, function)
