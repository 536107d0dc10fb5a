// A reviewer's edits to one revision, with undo and redo. Each change is stored in the `Draft`.

const EMPTY_STATE = { landmarks: {}, side: null, impression: null, values_digest: null, comment: null, osteotomy_request: null, ruler: null };
const LABEL_BY_FIELD = { side: "the side", impression: "the impression", comment: "the comment", osteotomy_request: "the plan", ruler: "the scale" };

export function isSamePosition(a, b) {
  return ["image", "frame", "x", "y"].every((property) => a?.[property] === b?.[property]);
}

export class Edits {
  #redoStack = [];
  #undoStack = [];

  /** `scene` has the landmarks and fields to which the edits apply. A `draft` of an earlier revision is rebased onto them. */
  constructor(scene, start, draft) {
    Object.assign(this, { scene, draft, initialState: { ...EMPTY_STATE, start } });
    const { state, base } = draft.content;
    this.state = { ...this.initialState, ...state };
    if (state && draft.isRebased) this.#rebaseState(base);
    if (this.isDirty) this.#undoStack.push(this.initialState);
    this.#saveDraft();
  }

  /** Apply edits that were made to `previousBase` to this revision, and record those that overwrite another change. */
  #rebaseState(previousBase) {
    const { start } = this.initialState;
    if (this.state.start !== start && !this.scene.baseLandmarksByStart[this.state.start]) {
      // The proposal no longer exists, so its landmarks become edits.
      this.state = { ...this.state, start, landmarks: { ...previousBase.landmarks, ...this.state.landmarks } };
    }
    const differsFromBase = (name, landmarks) => !isSamePosition(this.baseLandmarks[name], landmarks?.[name]);
    const landmarks = Object.fromEntries(Object.entries(this.state.landmarks).filter(([name]) => differsFromBase(name, this.state.landmarks)));
    this.state = { ...this.state, landmarks };
    const isFieldConflict = (field) =>
      this.state[field] !== null && JSON.stringify(this.scene.baseFields[field]) !== JSON.stringify(previousBase.fields?.[field]);
    const conflicts = [
      ...Object.keys(landmarks).filter((name) => differsFromBase(name, previousBase.landmarks)),
      ...Object.keys(LABEL_BY_FIELD).filter(isFieldConflict).map((field) => LABEL_BY_FIELD[field]),
    ];
    this.draft.updateContent({ conflicts });
  }

  /** The landmarks to which the edits apply. If the side was in doubt, they depend on the stated side. */
  get baseLandmarks() {
    const { start, side } = this.state;
    return this.scene.baseLandmarksByStart[`${start}:${side}`] ?? this.scene.baseLandmarksByStart[start] ?? {};
  }

  get landmarks() {
    return Object.fromEntries(Object.entries({ ...this.baseLandmarks, ...this.state.landmarks }).filter(([, position]) => position));
  }

  get isDirty() {
    return JSON.stringify(this.state) !== JSON.stringify(this.initialState);
  }

  get canUndo() {
    return this.#undoStack.length > 0;
  }

  get canRedo() {
    return this.#redoStack.length > 0;
  }

  /** Group all changes until the next call into one undo step. */
  beginUndoStep() {
    this.#undoStack.push(this.state);
    this.#redoStack = [];
  }

  updateState(changes) {
    this.state = { ...this.state, ...changes };
    this.draft.updateContent({ submission: null });
    this.#saveDraft();
  }

  /** Set the position of the landmark `name`. A null `position` removes the landmark. */
  setLandmark(name, position) {
    const landmarks = { ...this.state.landmarks, [name]: position };
    if (isSamePosition(position, this.baseLandmarks[name])) delete landmarks[name];
    this.updateState({ landmarks });
  }

  undoStep() {
    this.#restoreState(this.#undoStack, this.#redoStack);
  }

  redoStep() {
    this.#restoreState(this.#redoStack, this.#undoStack);
  }

  #restoreState(sourceStack, targetStack) {
    if (!sourceStack.length) return;
    targetStack.push(this.state);
    this.updateState(sourceStack.pop());
  }

  #saveDraft() {
    this.draft.updateContent({ state: this.isDirty ? this.state : null, base: { landmarks: this.baseLandmarks, fields: this.scene.baseFields } });
  }
}
